// The one boxed kernel: it repeats a plan that Python made, and asks Python for any other.
#pragma once

#include <ATen/Context.h>
#include <ATen/ThreadLocalPythonObjects.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/jit/python/pybind_utils.h>

#include <bit>
#include <span>

#include "streams.h"

namespace deferfuse {

enum Mode { kStrict, kDebug, kDeferAndFuse };  // deferfuse/record/modes.py
// deferfuse/graph/plan.py. Only a bundle has the last two: the word `item` itself, and a draw's words.
enum Kind { kInteger, kFloat, kReal, kImaginary, kFixed, kDraw };

struct Fresh {
  ArrayType type;
  Sizes sizes, strides;
  caffe2::TypeMeta dtype;
  size_t bytes;
};
struct Write { int64_t operand; ArrayType type; };
struct Slot { int64_t argument, item, kind; };
// An argument handed back, or fresh tensors by number, where -1 is an undefined tensor.
struct Return { int64_t argument; bool is_list; Words items; };

// What a plan has besides when it stands for all the ops of a compiled graph. Such a call also
// returns `number`. deferfuse/compile/capture.py makes them.
struct Bundle {
  int64_t number, value_count;
  Words places;  // of each write and fresh tensor among those values, or -1 for one that has none
  Words shifts;  // added to each offset. The tensor -1 has offset 0
  Words lines;
};

struct Plan {
  int64_t id;
  Words reads, offsets;
  std::vector<Write> writes;
  std::vector<Fresh> fresh;
  std::vector<Slot> slots;
  std::vector<Return> returns;
  bool random, checked, repeatable;
  std::optional<Bundle> bundle;
};

constexpr uint64_t kSpread = 0x9E3779B97F4A7C15ull;

inline uint64_t mix(uint64_t hash, uint64_t word) {
  return std::rotl((hash ^ word) * kSpread, 29);
}

// Its push_back is inlined, where std::vector's is not.
using Signature = c10::SmallVector<int64_t, 32>;

struct HashSignature {
  size_t operator()(const Signature& words) const {
    uint64_t hash = 0;
    // Unlike in `mix`, no multiplication waits for the one before.
    for (int64_t word : words) hash = std::rotl(hash, 7) + word * kSpread;
    return hash;
  }
};

// An operator as Python describes it. Bit n of a mask is argument n.
struct Operator {
  py::handle python;
  uint64_t varying;  // numbers that are inputs: only their range is part of the signature
  uint64_t written;
  bool multiplies;  // its plan may depend on the precision of matrix products
};

// All guarded by the tape's lock.
inline auto& plans = *new std::unordered_map<Signature, std::shared_ptr<const Plan>, HashSignature>;
inline std::vector<double> landmarks;
inline uint64_t calls = 0;

inline std::atomic<int64_t> global_mode{kStrict};
inline py::handle after_op;
inline std::atomic<bool> profiling{false};
inline const std::string kModeKey = "deferfuse.mode", kPrecisionKey = "deferfuse.precision";
inline c10::impl::PyInterpreter* interpreter;

// Thread-local Python objects are the one slot that PyTorch carries to autograd's threads.
inline int64_t local_setting(const std::string& key) {
  using Objects = at::impl::ThreadLocalPythonObjects;
  // An int is immutable and this thread holds a reference, so reading it needs no GIL.
  return Objects::contains(key) ? PyLong_AsLong(Objects::get(key)->ptr(interpreter)) : -1;
}

inline Mode current_mode() {
  int64_t local = local_setting(kModeKey);
  return Mode(local < 0 ? global_mode.load(std::memory_order_relaxed) : local);
}

// All that deferfuse/record/context.py reads to find the precision, as one word.
inline int64_t precision_settings() {
  if (int64_t local = local_setting(kPrecisionKey); local >= 0) return local;
  auto of = [](auto backend) { return int(at::globalContext().float32Precision(backend, at::Float32Op::MATMUL)); };
  return -1 - (of(at::Float32Backend::MKLDNN) << 8 | of(at::Float32Backend::CUDA));
}

// One call's signature and operands. deferfuse/record/signature.py draws the same distinctions.
struct Call {
  Signature signature;
  c10::SmallVector<Cell*, 8> operands;
  c10::SmallVector<const c10::TensorImpl*, 8> tensors;
  bool plain, aliased, differentiable;

  C10_ALWAYS_INLINE void put(int64_t word) { signature.push_back(word); }
  void put(c10::IntArrayRef words) {
    put(words.size());
    for (int64_t word : words) put(word);
  }

  void put_range(double number) {
    auto found = std::lower_bound(landmarks.begin(), landmarks.end(), number);
    bool exact = found != landmarks.end() && *found == number;
    put(std::isnan(number) ? -1 : (found - landmarks.begin()) * 4 + exact * 2 + std::signbit(number));
  }

  void put_number(const c10::Scalar& number, bool varying) {
    put(-16 - int(number.type()));
    if (number.isComplex()) {
      auto value = number.toComplexDouble();
      for (double part : {value.real(), value.imag()})
        varying ? put_range(part) : put(std::bit_cast<int64_t>(part));
    } else if (varying) put_range(number.toDouble());
    else if (number.isFloatingPoint()) put(std::bit_cast<int64_t>(number.toDouble()));
    else put(integer_of(number));
  }

  static int64_t integer_of(const c10::Scalar& number) {
    return number.type() == c10::kUInt64 ? int64_t(number.toUInt64()) : number.toLong();
  }

  static c10::Scalar number_in(const at::Tensor& tensor) {
    const void* data = tensor.const_data_ptr();
    if (!tensor.is_neg()) switch (tensor.scalar_type()) {
      case c10::kDouble: return *static_cast<const double*>(data);
      case c10::kFloat: return *static_cast<const float*>(data);
      case c10::kLong: return *static_cast<const int64_t*>(data);
      default: break;
    }
    // No mode may run under the tape's lock.
    c10::impl::ExcludeDispatchKeyGuard no_python(c10::python_ks);
    return tensor.item();
  }

  void describe(const at::Tensor& tensor, bool varying) {
    if (!tensor.defined()) return put(-1);
    const auto* impl = tensor.unsafeGetTensorImpl();
    if (impl->is_cpu() && impl->dim() == 0 && impl->has_storage() && !impl->key_set().has_any(c10::python_ks)) {
      put(impl->is_wrapped_number() ? -2 : -3);
      put(int(tensor.scalar_type()));
      return put_number(number_in(tensor), varying || !impl->is_wrapped_number());
    }
    Cell* cell = impl->has_storage() ? find_cell(impl->unsafe_storage()) : nullptr;
    if (cell == nullptr) return void(plain = false);
    if (cell->call == calls) {
      aliased = true;
    } else {
      cell->call = calls;
      cell->operand = operands.size();
      operands.push_back(cell);
    }
    tensors.push_back(impl);
    differentiable |= impl->autograd_meta() != nullptr && impl->requires_grad();
    put(cell->operand << 32 | int(cell->type.dtype) << 16 | int(tensor.scalar_type()) << 2 |
        impl->is_conj() << 1 | impl->is_neg());
    put(cell->type.shape);
    auto sizes = impl->sizes(), strides = impl->strides();
    put(sizes);
    int64_t end = impl->storage_offset() + 1;
    for (size_t axis = 0; axis < sizes.size(); ++axis) {
      put(strides[axis]);
      end += (sizes[axis] - 1) * strides[axis];
    }
    if (impl->numel() > 0 && end * int64_t(impl->itemsize()) > cell->bytes) plain = false;
  }

  void describe(const c10::IValue& value, bool varying) {
    if (value.isTensor()) describe(value.toTensor(), varying);
    else if (value.isNone()) put(-1);
    else if (value.isScalar()) put_number(value.toScalar(), varying);
    else if (value.isList()) {
      put(-4);
      for (const auto& item : value.toListRef()) describe(item, varying);
      put(-5);
    } else if (value.isString()) {
      put(-6);
      put(value.toStringView().size());
      for (char letter : value.toStringView()) put(letter);
    } else if (value.isDevice()) put(-1024 - (int(value.toDevice().type()) << 9) - value.toDevice().index());
    else if (value.isGenerator()) put(-64 - int(value.toGenerator().device().type()));
    else plain = false;
  }

  void describe(const Operator& op, std::span<c10::IValue> arguments) {
    ++calls;
    signature.clear();
    operands.clear();
    tensors.clear();
    plain = true;
    aliased = differentiable = false;
    put(reinterpret_cast<int64_t>(&op));
    put(int(c10::get_default_dtype_as_scalartype()) << 2 | (current_stream & kPinBits));
    if (op.multiplies) put(precision_settings());
    for (size_t index = 0; index < arguments.size(); ++index)
      describe(arguments[index], index < 64 && op.varying >> index & 1);
    // Whether a write overlaps a read is PyTorch's to judge, and depends on the offsets.
    if (aliased && op.written) for (const auto* tensor : tensors) put(tensor->storage_offset());
  }

  int64_t token(const Plan& plan, bool autograd) const {
    uint64_t token = plan.id;
    for (const Cell* cell : operands) token = mix(token, std::min(tape.recorded - cell->touched, kReach));
    return token << 1 | autograd;
  }
};

inline int64_t word_for(const Slot& slot, std::span<c10::IValue> arguments) {
  const auto& value = slot.item < 0 ? arguments[slot.argument] : arguments[slot.argument].toListRef()[slot.item];
  c10::Scalar number = value.isTensor() ? Call::number_in(value.toTensor()) : value.toScalar();
  switch (slot.kind) {
    case kInteger: return Call::integer_of(number);
    case kFloat: return std::bit_cast<int64_t>(number.toDouble());
    case kReal: return std::bit_cast<int64_t>(number.toComplexDouble().real());
    default: return std::bit_cast<int64_t>(number.toComplexDouble().imag());
  }
}

// Takes one draw's seed and offset, as the four 32-bit words that a lowering gets.
inline std::array<int64_t, 4> draw(std::span<c10::IValue> arguments) {
  at::Generator generator = default_generator;
  for (const auto& value : arguments)
    if (value.isGenerator() && value.toGenerator().defined()) generator = value.toGenerator();
  std::lock_guard guard(generator.mutex());
  uint64_t seed = generator.current_seed(), offset = generator.get_offset();
  generator.set_offset(offset + 1);
  return {uint32_t(seed), int64_t(seed >> 32), uint32_t(offset), int64_t(offset >> 32)};
}

inline at::Tensor allocate(const Fresh& fresh) {
  auto storage = c10::make_intrusive<c10::StorageImpl>(
      c10::StorageImpl::use_byte_size_t(), fresh.bytes, allocator.allocate(fresh.bytes), &allocator, true);
  auto tensor = at::detail::make_tensor_base<c10::TensorImpl>(std::move(storage), kKeys, fresh.dtype);
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(fresh.sizes, fresh.strides);
  return tensor;
}

inline py::list to_python(std::span<c10::IValue> arguments) {
  py::list list;
  for (const auto& value : arguments) list.append(torch::jit::toPyObject(value));
  return list;
}

class Kernel {
 public:
  Kernel(const Operator& op, const c10::FunctionSchema& schema, torch::jit::Stack& stack)
      : op(op), schema(schema), stack(stack), mode(current_mode()),
        arguments(stack.end() - schema.arguments().size(), stack.end()) {}

  void run() {
    ensure_active();
    bool observed = profiling.load(std::memory_order_relaxed);
    while (!(C10_UNLIKELY(observed) ? try_append_in_profile() : try_append())) {
      py::gil_scoped_acquire gil;
      if (!plan) {
        if (ask_python()) return;
      } else if (plan->checked && line < 0) {
        line = callbacks.attr("locate")().cast<int64_t>();
      } else {
        paced = true;
        callbacks.attr("pace")(int(cue));
      }
    }
    push_results();
    if (mode == kDeferAndFuse) return;
    py::gil_scoped_acquire gil;
    PyObject* result = PyObject_CallOneArg(after_op.ptr(), mode == kDebug ? Py_True : Py_False);
    if (result == nullptr) throw py::error_already_set();
    Py_DECREF(result);
  }

 private:
  C10_NOINLINE bool try_append_in_profile() {
    at::RecordFunction span(at::RecordScope::FUNCTION);
    if (span.isActive()) span.before("deferfuse::record");
    if (!try_append()) return false;
    call_python("profiling.note_op", position);
    return true;
  }

  // Returns false, with nothing changed, when Python is needed first.
  bool try_append() {
    static Call& call = *new Call;
    std::lock_guard guard(tape.lock);
    tape.sweep();
    call.describe(op, arguments);
    // Another thread may have changed an operand's storage while Python was planning.
    if (plan && call.signature != signature) plan = nullptr;
    if (!plan) {
      auto found = call.plain ? plans.find(call.signature) : plans.end();
      if (found != plans.end()) plan = found->second;
    } else if (plan->repeatable && call.plain) {
      plans.try_emplace(signature, plan);
    }
    if (plan && (!plan->checked || line >= 0)) {
      bool deferring = mode == kDeferAndFuse;
      bool backward = deferring && torch::autograd::get_current_graph_task_id() != -1;
      bool forward = call.differentiable && !backward && c10::GradMode::is_enabled();
      int64_t token = call.token(*plan, forward || backward);
      cue = deferring && !paced ? tape.cue(token, forward) : kNone;
      if (cue == kNone) return append(call, token, backward), true;
    }
    signature = call.signature;
    return false;
  }

  void append(const Call& call, int64_t token, bool backward) {
    // What can throw comes first, so that the tape never holds half an op.
    c10::SmallVector<int64_t, 8> numbers;
    for (const auto& slot : plan->slots) {
      if (slot.kind == kDraw) for (int64_t word : draw(arguments)) numbers.push_back(word);
      else numbers.push_back(slot.kind == kFixed ? slot.item : word_for(slot, arguments));
    }
    for (const auto& result : plan->fresh) fresh.push_back(allocate(result));
    if (plan->random) for (int64_t word : draw(arguments)) numbers.push_back(word);

    tape.tokens.push_back(token);
    tape.program.push_back(plan->id);
    for (int64_t operand : plan->reads) tape.program.push_back(tape.read(*call.operands[operand]));
    for (int64_t word : numbers) tape.numbers.push_back(word);
    for (Cell* cell : call.operands) cell->touched = tape.recorded;
    if (plan->bundle) append_bundle(call, *plan->bundle);
    else append_op(call);
    tape.after_backward |= backward;
    position = tape.recorded++;
    ++tape.pending, ++tape.matched;
  }

  void append_op(const Call& call) {
    for (int64_t tensor : plan->offsets) tape.offsets.push_back(call.tensors[tensor]->storage_offset());
    if (plan->checked) tape.lines.push_back(line);
    for (const auto& write : plan->writes) tape.write(*call.operands[write.operand], write.type);
    for (size_t index = 0; index < fresh.size(); ++index)
      tape.write(cell_of(fresh[index].storage()), plan->fresh[index].type);
  }

  // The values are numbered as if the bundle's ops had been recorded one by one.
  void append_bundle(const Call& call, const Bundle& bundle) {
    auto shift = bundle.shifts.begin();
    for (int64_t tensor : plan->offsets)
      tape.offsets.push_back(*shift++ + (tensor < 0 ? 0 : call.tensors[tensor]->storage_offset()));
    tape.lines.insert(tape.lines.end(), bundle.lines.begin(), bundle.lines.end());
    int64_t first = tape.value_cells.size();
    tape.value_cells.resize(first + bundle.value_count);
    auto places = bundle.places.begin();
    auto settle = [&](Cell& cell, const ArrayType& type) {
      int64_t place = *places++;
      if (place < 0) return void(cell.type = type);
      tape.write(cell, type);
      tape.value_cells.pop_back();
      tape.value_cells[cell.pending = first + place] = &cell;
    };
    for (const auto& write : plan->writes) settle(*call.operands[write.operand], write.type);
    for (size_t index = 0; index < fresh.size(); ++index)
      settle(cell_of(fresh[index].storage()), plan->fresh[index].type);
  }

  // Python answers with a plan, or runs the call itself. Returns whether it did the latter.
  bool ask_python() {
    py::tuple answer = callbacks.attr("record")(op.python, to_python(arguments));
    if (!answer[0].is_none()) return plan = answer[0].cast<std::shared_ptr<Plan>>(), false;
    const auto& returns = schema.returns();
    c10::SmallVector<c10::IValue, 4> results;
    for (size_t index = 0; index < returns.size(); ++index) {
      py::object result = returns.size() == 1 ? py::object(answer[1]) : py::object(answer[1][py::int_(index)]);
      results.push_back(torch::jit::toIValue(result, returns[index].type()));
    }
    replace_arguments(results);
    return true;
  }

  void push_results() {
    auto take = [&](int64_t item) { return item < 0 ? at::Tensor() : std::move(fresh[item]); };
    c10::SmallVector<c10::IValue, 4> results;
    for (const auto& result : plan->returns) {
      if (result.argument >= 0) {
        results.push_back(arguments[result.argument]);
      } else if (result.is_list) {
        c10::List<at::Tensor> list;
        list.reserve(result.items.size());
        for (int64_t item : result.items) list.push_back(take(item));
        results.emplace_back(std::move(list));
      } else {
        results.emplace_back(take(result.items[0]));
      }
    }
    if (plan->bundle) results.emplace_back(plan->bundle->number);
    replace_arguments(results);
  }

  void replace_arguments(c10::SmallVector<c10::IValue, 4>& results) {
    torch::jit::drop(stack, arguments.size());
    for (auto& result : results) stack.push_back(std::move(result));
  }

  const Operator& op;
  const c10::FunctionSchema& schema;
  torch::jit::Stack& stack;
  const Mode mode;
  std::span<c10::IValue> arguments;
  std::shared_ptr<const Plan> plan;
  Signature signature;
  c10::SmallVector<at::Tensor, 4> fresh;
  int64_t line = -1, position = -1;
  Cue cue = kNone;
  bool paced = false;
};

// Asks Python, once for each operator, how to read its arguments.
inline const Operator& operator_for(const c10::FunctionSchema& schema) {
  // By name, since a custom operator can be removed and its schema's address used again.
  static auto& known = *new std::unordered_map<const c10::FunctionSchema*, std::pair<c10::OperatorName, const Operator*>>;
  static std::mutex lock;
  {
    std::lock_guard guard(lock);
    auto found = known.find(&schema);
    if (found != known.end() && found->second.first == schema.operator_name()) return *found->second.second;
  }
  Operator* op;
  {
    py::gil_scoped_acquire gil;
    py::tuple answer = callbacks.attr("describe")(schema.name(), schema.overload_name());
    op = new Operator{py::object(answer[0]).release(), answer[1].cast<uint64_t>(), answer[2].cast<uint64_t>(),
                      answer[0].attr("multiplies").cast<bool>()};
  }
  std::lock_guard guard(lock);
  known.insert_or_assign(&schema, std::pair{schema.operator_name(), op});
  return *op;
}

// The kernel of an operator that was registered by name, which can remember its description.
struct NamedKernel final : c10::OperatorKernel {
  std::atomic<const Operator*> op{nullptr};

  void operator()(const c10::OperatorHandle& handle, c10::DispatchKeySet, torch::jit::Stack* stack) {
    if (op.load() == nullptr) op = &operator_for(handle.schema());
    Kernel(*op, handle.schema(), *stack).run();
  }
};

inline void fallback_kernel(const c10::OperatorHandle& handle, torch::jit::Stack* stack) {
  Kernel(operator_for(handle.schema()), handle.schema(), *stack).run();
}

}  // namespace deferfuse
