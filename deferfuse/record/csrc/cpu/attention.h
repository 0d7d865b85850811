// Paged attention that reads the cache where it lies. ops/serving/paged_attention.py has the layout.
//
// XLA's loops copy each page before they read it, and take long to compile for every layer. Here a
// vector holds one number for each of eight rows, a row being one query head of one token.
#pragma once

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <vector>

namespace deferfuse::cpu::paged {

constexpr int kRows = 8, kKeys = 8;
using Rows = float __attribute__((vector_size(kRows * sizeof(float)), aligned(4), may_alias));
using Integers = int32_t __attribute__((vector_size(kRows * sizeof(float))));

struct Call {
  const float* query;
  const int32_t *table, *lengths, *starts;
  float* output;
  int64_t heads, key_heads, features, page, page_count, table_width, window;
  float scale, soft_cap;
};

// For exponents that are not positive, to within 2 units of the last place.
__attribute__((always_inline)) inline void exponentiate(Rows& x) {
  Rows bounded = x < -87.f ? Rows{} - 87.f : x;
  Integers twos = __builtin_convertvector(bounded * 1.44269504f - 0.5f, Integers);
  Rows whole = __builtin_convertvector(twos, Rows), rest = bounded - whole * 0.693359375f + whole * 2.12194440e-4f;
  Rows series = Rows{} + 1.f / 5040;
  for (float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) series = series * rest + term;
  x = x < -87.f ? Rows{} : series * (Rows)((twos + 127) << 23);
}

// Up to eight rows of one sequence that share a key head, from `first` on.
template <typename Stored>
#ifdef __x86_64__
__attribute__((target_clones("fma", "default")))
#endif
static void attend(const Call& call, const Stored* cache, int64_t sequence, int64_t head, int64_t first, float* scratch) {
  int64_t features = call.features, group = call.heads / call.key_heads;
  int64_t count = call.starts[sequence + 1] - call.starts[sequence], rows = std::min<int64_t>(kRows, count * group - first);
  Rows *queries = (Rows*)scratch, *weighted = queries + features;
  float* widened = (float*)(weighted + features);
  Integers positions;
  int64_t places[kRows];
  for (int row = 0; row < kRows; ++row) {
    int64_t own = first + std::min<int64_t>(row, rows - 1), token = own / group;
    positions[row] = call.lengths[sequence] - count + token;
    places[row] = ((call.starts[sequence] + token) * call.heads + head * group + own % group) * features;
    for (int64_t at = 0; at < features; ++at) scratch[at * kRows + row] = call.query[places[row] + at];
  }
  std::fill_n((float*)weighted, features * kRows, 0.f);
  auto pair_at = [&](int64_t position) {
    int64_t entry = std::min(position / call.page, call.table_width - 1);
    int64_t page = std::clamp<int64_t>(call.table[sequence * call.table_width + entry], 0, call.page_count - 1);
    return cache + ((page * call.page + position % call.page) * call.key_heads + head) * 2 * features;
  };
  Rows peak = Rows{} - INFINITY, total{};
  int64_t last = positions[kRows - 1];
  for (int64_t start = std::max<int64_t>(positions[0] + 1 - call.window, 0); start <= last; start += kKeys) {
    const float* pairs[kKeys];
    for (int key = 0; key < kKeys; ++key) {
      const Stored* pair = pair_at(std::min(start + key, last));
      if constexpr (std::is_same_v<Stored, float>) pairs[key] = pair;
      else pairs[key] = std::copy_n(pair, 2 * features, widened + key * 2 * features) - 2 * features;
      const char* next = (const char*)pair_at(std::min(start + key + kKeys, last));
      for (size_t byte = 0; byte < 2 * features * sizeof(Stored); byte += 64) __builtin_prefetch(next + byte);
    }
    Rows scores[kKeys] = {}, highest = peak;
    for (int64_t at = 0; at < features; ++at)
#pragma GCC unroll 8
      for (int key = 0; key < kKeys; ++key) scores[key] += queries[at] * pairs[key][at];
#pragma GCC unroll 8
    for (int key = 0; key < kKeys; ++key) {
      Rows score = scores[key] * call.scale;
      if (call.soft_cap)
        for (int row = 0; row < kRows; ++row) score[row] = call.soft_cap * std::tanh(score[row] / call.soft_cap);
      Integers distance = positions - int32_t(start + key);
      scores[key] = (distance >= 0) & (distance < int32_t(call.window)) ? score : Rows{} - INFINITY;
      highest = scores[key] > highest ? scores[key] : highest;
    }
    Rows shift = highest == -INFINITY ? Rows{} : highest, decay = peak - shift;
    exponentiate(decay);
    peak = highest, total *= decay;
#pragma GCC unroll 8
    for (int key = 0; key < kKeys; ++key) exponentiate(scores[key] -= shift), total += scores[key];
    for (int64_t at = 0; at < features; ++at) {
      Rows sum = weighted[at] * decay;
#pragma GCC unroll 8
      for (int key = 0; key < kKeys; ++key) sum += scores[key] * pairs[key][features + at];
      weighted[at] = sum;
    }
  }
  for (int64_t at = 0; at < features; ++at) {
    Rows result = weighted[at] / total;
    for (int row = 0; row < rows; ++row) call.output[places[row] + at] = result[row];
  }
}

// The tensors are the query, the cache, the table, the lengths, the starts, this part's number, and
// the output. The settings are the number of parts, the window, and the bits of two floats.
template <typename Stored>
void run_part(c10::ArrayRef<at::Tensor> tensors, c10::IntArrayRef settings) {
  const at::Tensor &query = tensors[0], &cache = tensors[1];
  auto integers = [&](int index) { return (const int32_t*)tensors[index].const_data_ptr(); };
  auto real = [&](int index) { return std::bit_cast<float>(int32_t(settings[index])); };
  Call call{(const float*)query.const_data_ptr(), integers(2), integers(3), integers(4), (float*)tensors[6].data_ptr(),
            query.size(1), cache.size(2) / 2, query.size(2), cache.size(1), cache.size(0), tensors[2].size(1),
            settings[1], real(2), real(3)};
  std::vector<float> scratch(2 * (kRows + kKeys) * call.features);
  int64_t part = *integers(5), sequences = tensors[3].size(0), item = 0, width = call.heads * call.features;
  TORCH_CHECK(std::is_sorted(call.starts, call.starts + sequences + 1) && call.starts[0] == 0 &&
              call.starts[sequences] <= query.size(0), "paged attention got starts that do not fit its tokens");
  for (int64_t sequence = 0; sequence < sequences; ++sequence) {
    int64_t rows = (call.starts[sequence + 1] - call.starts[sequence]) * (call.heads / call.key_heads);
    for (int64_t first = 0; first < rows; first += kRows)
      for (int64_t head = 0; head < call.key_heads; ++head)
        if (item++ % settings[0] == part) attend(call, (const Stored*)cache.const_data_ptr(), sequence, head, first, scratch.data());
  }
  if (part == 0) std::fill(call.output + call.starts[sequences] * width, call.output + query.numel(), 0.f);
}

// The tensors are the cache, each new token's page and place, its keys and values, and the cache
// again as the result. A token whose page is out of range is padding.
inline void store(c10::ArrayRef<at::Tensor> tensors) {
  const at::Tensor& cache = tensors[4];
  auto *pages = (const int32_t*)tensors[1].const_data_ptr(), *places = (const int32_t*)tensors[2].const_data_ptr();
  size_t bytes = cache.stride(1) * cache.itemsize();
  for (int64_t token = 0; token < tensors[1].size(0); ++token)
    if (pages[token] >= 0 && pages[token] < cache.size(0))
      std::memcpy((char*)cache.data_ptr() + (pages[token] * cache.size(1) + places[token]) * bytes,
                  (const char*)tensors[3].const_data_ptr() + token * bytes, bytes);
}

inline void run(c10::ArrayRef<at::Tensor> tensors, c10::IntArrayRef settings) {
  switch (tensors[1].scalar_type()) {
    case c10::kFloat: return run_part<float>(tensors, settings);
    case c10::kHalf: return run_part<c10::Half>(tensors, settings);
    case c10::kBFloat16: return run_part<c10::BFloat16>(tensors, settings);
    case c10::kFloat8_e5m2: return run_part<c10::Float8_e5m2>(tensors, settings);
    default: return run_part<c10::Float8_e4m3fn>(tensors, settings);
  }
}

}  // namespace deferfuse::cpu::paged
