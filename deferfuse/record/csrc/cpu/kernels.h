// ATen's CPU kernels, as a custom call of XLA's CPU backend. backends/cpu/library.py makes the calls.
#pragma once

#include <ATen/Dispatch.h>
#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/baddbmm_cpu_dispatch.h>
#include <ATen/ops/convolution.h>
#include <ATen/ops/convolution_backward.h>
#include <ATen/ops/cumprod.h>
#include <ATen/ops/cumsum.h>
#include <ATen/ops/sort.h>
#include <ATen/record_function.h>
#include <xla/ffi/api/ffi.h>

#include <span>

#include "attention.h"
#include "products.h"

// Not every build of torch has these.
namespace at::native {
__attribute__((weak)) TORCH_API void mkldnn_matmul(const Tensor&, const Tensor&, const Tensor&, float beta, float alpha);
}
extern "C" __attribute__((weak, visibility("default"))) int omp_get_max_threads();
extern "C" __attribute__((weak, visibility("default"))) void omp_set_num_threads(int);
extern "C" __attribute__((weak, visibility("default"))) int MKL_Set_Num_Threads_Local(int);

namespace deferfuse::cpu {

namespace ffi = xla::ffi;
using Tensors = c10::SmallVector<at::Tensor, 4>;  // the operands, then the results
using Settings = c10::IntArrayRef;
using Kernel = void (*)(Tensors&, Settings);

// The operands are two stacks of matrices, and perhaps an addend. Only oneDNN takes one.
inline void product_by_onednn(Tensors& tensors, Settings) {
  // It takes a dense matrix either way round, and would make any other row-major.
  auto dense = [](const at::Tensor& stack) {
    at::Tensor matrices = stack.size(1) == 1 ? stack[0][0] : stack[0];
    return matrices.is_non_overlapping_and_dense() ? matrices : matrices.clone();
  };
  bool adds = tensors.size() > 3;
  at::Tensor result = tensors.back(), target = result.is_contiguous() ? result : result.new_empty(result.sizes());
  if (adds) target.copy_(tensors[2]);
  at::native::mkldnn_matmul(dense(tensors[0]), dense(tensors[1]), dense(target), adds, 1);
  if (!target.is_same(result)) result.copy_(target);
}

inline void product_by_blas(Tensors& tensors, Settings) {
  for (int64_t outer = 0; outer < tensors[2].size(0); ++outer) {
    at::Tensor result = tensors[2][outer];
    at::cpu::baddbmm_out(result, result, tensors[0][outer], tensors[1][outer], 0, 1);
  }
}

// The gradient of a depthwise weight. For wide windows, oneDNN has only its slow reference kernel.
// The channels of the image and the output lie together.
using Planes = at::TensorAccessor<float, 4>;
#ifdef __x86_64__
__attribute__((target_clones("avx512f", "avx2", "default")))
#endif
static void depthwise_weights(Planes image, Planes output, Planes weight, Settings settings) {
  constexpr int64_t kLanes = 16;
  using Lanes = float __attribute__((vector_size(kLanes * sizeof(float)), aligned(4), may_alias));
  // The outputs along an axis whose window has this tap inside the image, and where the first reads.
  auto span = [&](int axis, int64_t tap) {
    int64_t stride = settings[axis], shift = tap * settings[4 + axis] - settings[2 + axis];
    auto reaching = [&](int64_t place) { return std::clamp<int64_t>((place - shift + stride - 1) / stride, 0, output.size(2 + axis)); };
    return std::array{reaching(0), reaching(image.size(2 + axis)), reaching(0) * stride + shift};
  };
  int64_t channels = weight.size(0), step = settings[1] * image.stride(3), output_step = output.stride(3);
  std::vector<float> totals(channels);
  for (int64_t down = 0; down < weight.size(2); ++down)
    for (int64_t across = 0; across < weight.size(3); ++across) {
      auto [top, bottom, image_top] = span(0, down);
      auto [left, right, image_left] = span(1, across);
      std::fill(totals.begin(), totals.end(), 0);
      for (int64_t batch = 0; batch < image.size(0); ++batch)
        for (int64_t row = top; row < bottom; ++row) {
          const float *read = &image[batch][0][image_top + (row - top) * settings[0]][image_left], *given = &output[batch][0][row][left];
          int64_t channel = 0;
          for (; channel + kLanes <= channels; channel += kLanes) {
            Lanes total{};
            for (int64_t at = 0; at < right - left; ++at)
              total += *reinterpret_cast<const Lanes*>(read + at * step + channel) * *reinterpret_cast<const Lanes*>(given + at * output_step + channel);
            *reinterpret_cast<Lanes*>(&totals[channel]) += total;
          }
          for (; channel < channels; ++channel) {
            float total = 0;
            for (int64_t at = 0; at < right - left; ++at) total += read[at * step + channel] * given[at * output_step + channel];
            totals[channel] += total;
          }
        }
      for (int64_t channel = 0; channel < channels; ++channel) weight[channel][0][down][across] = totals[channel];
    }
}

// `settings` has the stride, the padding and the dilation. `map` says which tensor is the result.
enum Map { kOutputs, kImages, kWeights };
template <Map map>
void convolve(Tensors& tensors, Settings settings) {
  const auto &image = tensors[map == kImages ? 2 : 0], &weight = tensors[map == kWeights ? 2 : 1];
  size_t rank = settings.size() / 3;
  auto stride = settings.slice(0, rank), padding = settings.slice(rank, rank), dilation = settings.slice(2 * rank);
  std::vector<int64_t> none(rank);
  int64_t groups = image.size(1) / weight.size(1);
  if (map == kOutputs) {
    tensors[2].copy_(at::convolution(image, weight, {}, stride, padding, dilation, false, none, groups));
    return;
  }
  if (map == kWeights && rank == 2 && weight.size(0) == groups && weight.size(1) == 1 && weight.scalar_type() == c10::kFloat)
    return depthwise_weights(image.accessor<float, 4>(), tensors[1].accessor<float, 4>(), weight.accessor<float, 4>(), settings);
  auto gradients = at::convolution_backward(tensors[map == kImages ? 0 : 1], image, weight, {}, stride, padding, dilation,
                                            false, none, groups, {map == kImages, map == kWeights, false});
  tensors[2].copy_(std::get<map == kImages ? 0 : 1>(gradients));
}

// Of rows of integer keys. ATen's takes any of equal keys, and this takes the first.
template <typename Key>
void top_k(Tensors& tensors) {
  auto keys = tensors[0].accessor<Key, 2>();
  auto positions = tensors[1].accessor<int32_t, 2>();
  size_t count = positions.size(1);
  std::vector<std::pair<Key, int32_t>> best;  // the key's complement, and its position
  auto trim = [&] {
    std::nth_element(best.begin(), best.begin() + count - 1, best.end());
    best.resize(count);
    return ~best.back().first;
  };
  for (int64_t row = 0; row < keys.size(0); ++row) {
    best.clear();
    const Key *line = keys[row].data(), *end = line + keys.size(1), *at = line;
    for (std::optional<Key> worst; at < end; ++at) {
      if (worst && (at = std::find_if(at, end, [least = *worst](Key key) { return key > least; })) == end) break;
      best.emplace_back(~*at, at - line);
      if (best.size() == 2 * count + 16) worst = trim();
    }
    trim();
    std::sort(best.begin(), best.end());
    for (size_t place = 0; place < count; ++place) positions[row][place] = best[place].second;
  }
}

// Along rows. Unlike ATen's, it skips an index that is out of range, as XLA's does.
template <typename Value>
void scatter_add(Tensors& tensors) {
  auto indices = tensors[1].accessor<int32_t, 2>();
  auto given = tensors[0].accessor<Value, 2>(), updates = tensors[2].accessor<Value, 2>(), totals = tensors[3].accessor<Value, 2>();
  uint32_t length = totals.size(1);
  for (int64_t row = 0; row < totals.size(0); ++row) {
    Value* line = totals[row].data();
    const Value* update = updates[row].data();
    std::copy_n(given[row].data(), length, line);
    for (uint32_t index : std::span(indices[row].data(), indices.size(1))) {
      if (index < length) line[index] += *update;
      ++update;
    }
  }
}

inline const std::pair<std::string_view, Kernel> kKernels[] = {
    {"product_by_onednn", product_by_onednn},
    {"product_by_blas", product_by_blas},
    {"product_by_panels", nullptr},  // it takes no tensors, whose making would outlast a small product
    {"outputs", convolve<kOutputs>},
    {"images", convolve<kImages>},
    {"weights", convolve<kWeights>},
    {"paged_attention", [](Tensors& tensors, Settings settings) { paged::run(tensors, settings); }},
    {"store_in_pages", [](Tensors& tensors, Settings) { paged::store(tensors); }},
    {"sort", [](Tensors& tensors, Settings axis) { at::sort_out(tensors[1], tensors[2], tensors[0], std::optional(true), axis[0]); }},
    {"top_k", [](Tensors& tensors, Settings) { tensors[0].scalar_type() == c10::kInt ? top_k<int32_t>(tensors) : top_k<int64_t>(tensors); }},
    {"scatter_add", [](Tensors& tensors, Settings) { AT_DISPATCH_ALL_TYPES(tensors[0].scalar_type(), "scatter_add", [&] { scatter_add<scalar_t>(tensors); }); }},
    {"cumsum", [](Tensors& tensors, Settings axis) { at::cumsum_out(tensors[1], tensors[0], axis[0], tensors[1].scalar_type()); }},
    {"cumprod", [](Tensors& tensors, Settings axis) { at::cumprod_out(tensors[1], tensors[0], axis[0], tensors[1].scalar_type()); }},
};

inline c10::ScalarType dtype_of(ffi::DataType type) {
  switch (type) {
    case ffi::PRED: return c10::kBool;
    case ffi::U8: return c10::kByte;
    case ffi::S8: return c10::kChar;
    case ffi::S16: return c10::kShort;
    case ffi::S32: return c10::kInt;
    case ffi::S64: return c10::kLong;
    case ffi::F8E4M3FN: return c10::kFloat8_e4m3fn;
    case ffi::F8E5M2: return c10::kFloat8_e5m2;
    case ffi::F16: return c10::kHalf;
    case ffi::BF16: return c10::kBFloat16;
    case ffi::F32: return c10::kFloat;
    case ffi::F64: return c10::kDouble;
    default: TORCH_CHECK(false, "a library call has a dtype that ATen lacks");
  }
}

// A short launch runs on the user's thread, whose modes must not see these ops. And OpenMP's
// threads would spin beside XLA's, so a kernel keeps to one thread, and the work is split outside it.
class Unobserved {
 public:
  Unobserved() {
    at::internal::lazy_init_num_threads();
    if (omp_get_max_threads) openmp = omp_get_max_threads(), omp_set_num_threads(1);
    if (MKL_Set_Num_Threads_Local) mkl = MKL_Set_Num_Threads_Local(1);
  }
  ~Unobserved() {
    if (omp_get_max_threads) omp_set_num_threads(openmp);
    if (MKL_Set_Num_Threads_Local) MKL_Set_Num_Threads_Local(mkl);
  }

 private:
  int openmp, mkl;
  at::DisableRecordFunctionGuard unrecorded;
  c10::impl::ForceDispatchKeyGuard plain{c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
                                         c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset};
};

// One call. Its parts form a grid, each of whose axes divides some axis of some of the buffers.
struct Work {
  Kernel kernel;
  Settings settings, grid;
  // For each buffer: the tensor's axes from the outermost in memory, then the axis that each axis
  // of the grid divides, or -1.
  Settings layouts;
  c10::SmallVector<ffi::AnyBuffer, 4> buffers;
  int64_t count = 1;
  std::atomic<int64_t> next{0};
  std::atomic<int> done{0};
  std::mutex lock;
  ffi::Error error;

  static Strided part_of(const ffi::AnyBuffer& buffer, const int64_t*& layout, Settings grid, int64_t part) {
    auto dimensions = buffer.dimensions();
    c10::SmallVector<int64_t, 5> sizes(dimensions.size()), strides(dimensions.size());
    for (int64_t at = dimensions.size() - 1, stride = 1; at >= 0; stride *= dimensions[at--])
      sizes[layout[at]] = dimensions[at], strides[layout[at]] = stride;
    layout += dimensions.size();
    int64_t offset = 0;
    for (int64_t parts : grid) {
      int64_t axis = *layout++, place = part % parts;
      part /= parts;
      if (axis < 0) continue;
      int64_t start = sizes[axis] * place / parts;
      offset += start * strides[axis];
      sizes[axis] = sizes[axis] * (place + 1) / parts - start;
    }
    return {buffer.untyped_data(), sizes, strides, offset};
  }

  static at::Tensor tensor_of(const ffi::AnyBuffer& buffer, const Strided& part) {
    c10::Storage storage(c10::Storage::use_byte_size_t(), buffer.size_bytes(), {buffer.untyped_data(), c10::kCPU});
    auto tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU),
                                                           c10::scalarTypeToTypeMeta(dtype_of(buffer.element_type())));
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(part.sizes, part.strides, part.offset);
    return tensor;
  }

  void run(int64_t part) {
    try {
      c10::SmallVector<Strided, 4> parts;
      const int64_t* layout = layouts.data();
      for (const auto& buffer : buffers) parts.push_back(part_of(buffer, layout, grid, part));
      if (kernel == nullptr) return multiply_stacks(parts[0], parts[1], parts[2]);
      Unobserved scope;
      Tensors tensors;
      for (size_t index = 0; index < parts.size(); ++index) tensors.push_back(tensor_of(buffers[index], parts[index]));
      kernel(tensors, settings);
    } catch (const std::exception& failure) {
      auto* own = dynamic_cast<const c10::Error*>(&failure);
      std::string message = own ? own->what_without_backtrace() : failure.what();
      bool lacks_memory = message.find("alloc") != std::string::npos;
      std::lock_guard guard(lock);
      error = {lacks_memory ? ffi::ErrorCode::kResourceExhausted : ffi::ErrorCode::kInternal, message};
    }
  }

  // A thread that comes late finds no part left, and touches nothing of the call's.
  void help() {
    for (int64_t part; (part = next++) < count;) {
      run(part);
      if (++done == count) done.notify_one();
    }
  }
};

constexpr std::chrono::microseconds kPatience{100};

using Numbers = ffi::Span<const int64_t>;

inline ffi::Error call(ffi::ThreadPool pool, std::string_view kernel, Numbers settings, Numbers grid, Numbers layouts,
                       ffi::RemainingArgs operands, ffi::RemainingRets results) {
  auto found = std::find_if(std::begin(kKernels), std::end(kKernels), [&](auto& each) { return each.first == kernel; });
  if (found == std::end(kKernels)) return ffi::Error::InvalidArgument("no library kernel has this name");
  auto work = std::make_shared<Work>();
  work->kernel = found->second;
  for (auto [to, from] : {std::pair{&work->settings, settings}, {&work->grid, grid}, {&work->layouts, layouts}})
    *to = Settings(from.begin(), from.size());
  for (size_t index = 0; index < operands.size(); ++index) work->buffers.push_back(*operands.get<ffi::AnyBuffer>(index));
  for (size_t index = 0; index < results.size(); ++index) work->buffers.push_back(**results.get<ffi::AnyBuffer>(index));
  for (int64_t parts : grid) work->count *= parts;

  for (int64_t helper = 1; helper < std::min(work->count, pool.num_threads()); ++helper) pool.Schedule([work] { work->help(); });
  work->help();
  // Every part that is left is being run, so this wait needs no thread that the pool may lack.
  // They are about as long as its own, and sleeping would add the time of waking up.
  for (auto end = std::chrono::steady_clock::now() + kPatience; work->done < work->count && std::chrono::steady_clock::now() < end;) {}
  for (int seen; (seen = work->done) < work->count;) work->done.wait(seen);
  return work->error;
}

XLA_FFI_DEFINE_HANDLER(handler, call,
                       ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Attr<std::string_view>("kernel").Attr<Numbers>("settings")
                           .Attr<Numbers>("grid").Attr<Numbers>("layouts").RemainingArgs().RemainingRets());

}  // namespace deferfuse::cpu
