// How the ops of a `defer_and_fuse` block reach its tape, and those of other threads its memory.
#pragma once

#include <ATen/record_function.h>

#include <unordered_set>

#include "host_tape.h"
#include "route.h"

namespace deferfuse {

// PyTorch keeps this key for use outside its tree. It lies below autograd, and above every backend.
constexpr auto kBlockKey = c10::DispatchKey::Fake;
constexpr c10::DispatchKeySet kBelowBlock(c10::DispatchKeySet::FULL_AFTER, kBlockKey);

// An input that others may change is copied at the call, up to this size or that of a pending one.
constexpr int64_t kMostCopied = 1 << 22;
// A launch rewrites a whole storage, so a write to a small part of a larger one is not deferred.
constexpr int64_t kLargeStorage = 1 << 20, kSmallPart = 16;
constexpr int64_t kMostIndices = 1 << 16;
constexpr int64_t kMostAxes = 32;

inline thread_local HostTape* open_tape = nullptr;

inline bool is_recording() {
  auto keys = c10::impl::tls_local_dispatch_key_set();
  return open_tape != nullptr && keys.included_.has(kBlockKey) && !keys.excluded_.has(kBlockKey);
}

inline int64_t span_of(const at::Tensor& tensor) {
  int64_t elements = 1;
  for (int64_t axis = 0; axis < tensor.dim(); ++axis) elements += (tensor.size(axis) - 1) * tensor.stride(axis);
  return tensor.numel() ? elements * tensor.itemsize() : 0;
}

inline at::Tensor copy_of(const at::Tensor& tensor) {
  size_t bytes = span_of(tensor);
  auto memory = c10::GetCPUAllocator()->allocate(bytes);
  if (bytes) std::memcpy(memory.get(), tensor.const_data_ptr(), bytes);
  Fresh fresh{{}, Sizes(tensor.sizes()), Sizes(tensor.strides()), tensor.dtype(), bytes};
  auto copy = fresh.on(std::move(memory), c10::GetCPUAllocator(), c10::DispatchKey::CPU);
  copy._set_conj(tensor.is_conj());
  copy._set_neg(tensor.is_neg());
  return copy;
}

class BlockRoute final : Route {
 public:
  BlockRoute(HostTape& tape, const Operator& op, const c10::FunctionSchema& schema, torch::jit::Stack& stack)
      : Route(tape, op, schema, stack, true), host(tape) {}

  // Returns false, with the stack as it was, for a call that the CPU should run now.
  bool record() {
    if (!is_worth_recording()) return false;
    c10::SmallVector<c10::IValue, 8> originals;
    if (!shared.empty()) originals.assign(arguments.begin(), arguments.end()), copy_shared();
    if (run() == kDeclined) return std::move(originals.begin(), originals.end(), arguments.begin()), false;
    return true;
  }

 private:
  bool is_worth_recording() {
    bool possible = true, any = false, all_known = true, all_single = true, all_indices = true;
    int64_t largest_pending = 0, largest_shared = 0;
    std::lock_guard guard(recording_lock);
    for (size_t index = 0; index < arguments.size(); ++index)
      for_each_tensor(arguments[index], [&](const at::Tensor& tensor) {
        if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) return;
        auto* storage = host_storage(tensor);
        possible &= storage != nullptr && !tensor.is_quantized() && !tensor._is_zerotensor() && !hides_storages(tensor) &&
                    !tensor.key_set().has_any(c10::python_ks) && tensor.dim() <= kMostAxes;
        if (!possible) return;
        int64_t span = span_of(tensor), bytes = storage->nbytes();
        possible &= span == 0 || tensor.storage_offset() * int64_t(tensor.itemsize()) + span <= bytes;
        bool written = Operator::has(op.written, index);
        any = true;
        all_single &= tensor.numel() <= 1;
        all_indices &= c10::isIntegralType(tensor.scalar_type(), true) && tensor.numel() <= kMostIndices;
        if (HostTape::is_stale(*storage)) {
          all_known = false;
          largest_pending = std::max(largest_pending, span);
        } else if (!host.find(storage) && guards::owner_of(*storage) == guards::Owner::kOther) {
          possible &= !written && !op.mutates;
          largest_shared = std::max(largest_shared, span);
          shared.push_back(tensor.unsafeGetTensorImpl());
        } else if (written && bytes > kLargeStorage && int64_t(tensor.nbytes()) * kSmallPart < bytes) {
          possible = false;
        }
      });
    // Known numbers, such as an optimizer's step counter, are soon read again. So are copies of
    // lengths, indices and generator states, which kernels make in order to read them.
    bool is_bookkeeping = any && all_known && (all_single || (all_indices && op.treatment == Treatment::kCopy));
    return possible && !is_bookkeeping && largest_shared <= std::max(kMostCopied, largest_pending);
  }

  void copy_shared() {
    auto own = [&](const c10::IValue& value) -> c10::IValue {
      if (!value.isTensor() || !std::count(shared.begin(), shared.end(), value.unsafeToTensorImpl())) return value;
      settle(*host_storage(value.toTensor()), Access::kRead);
      return copy_of(value.toTensor());
    };
    for (auto& value : arguments) {
      if (!value.isList()) {
        value = own(value);
        continue;
      }
      auto list = value.toList().copy();
      for (size_t index = 0; index < list.size(); ++index) list.set(index, own(list.get(index)));
      value = std::move(list);
    }
  }

  // Another block may hold an operand too, and so may this one, through another slice of a file.
  bool has_access(const Call& call) override {
    for (size_t operand = 0; operand < call.operands.size(); ++operand) {
      auto& cell = *static_cast<HostCell*>(call.operands[operand]);
      if (HostTape::all.size() == 1 && !cell.in_file) continue;
      auto is_it = [&](const Write& write) { return write.operand == int64_t(operand); };
      wanted = std::any_of(plan->writes.begin(), plan->writes.end(), is_it) ? Access::kWrite : Access::kRead;
      if (wanted == Access::kRead && (cell.value != 0 || cell.stale)) continue;
      auto [holder, other] = HostTape::obstacle(cell.memory(), wanted, &host);
      // Two slices in one call are left to the CPU, which can judge how they overlap.
      if (other != nullptr && other->call == Call::count) return plan = Plan::at_once(false), contested = nullptr, false;
      if (other != nullptr) return contested = &cell.memory(), false;
      // Another block may have filled it since this cell was made.
      if (!cell.stale) cell.address = static_cast<const char*>(guards::pointer_of(cell.memory()).get());
    }
    return true;
  }

  void gain_access() override {
    if (contested != nullptr) settle(*contested, wanted, true, &host);
  }

  HostTape& host;
  c10::SmallVector<const c10::TensorImpl*, 4> shared;
  guards::Storage* contested = nullptr;
  Access wanted = Access::kRead;
};

inline void settle_for(const Operator& op, c10::ArrayRef<c10::IValue> arguments, bool raises) {
  if (op.treatment == Treatment::kFactory) return;
  settle_arguments(arguments, op.treatment == Treatment::kExclusive ? ~uint64_t(0) : op.written, raises);
}

inline void block_kernel(const c10::OperatorHandle& handle, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  keys = keys & kBelowBlock;
  // In torch 2.11 subclasses and modes come later. They go first, and their own ops come back here.
  if (keys.has(c10::DispatchKey::Python)) return handle.redispatchBoxed(keys, stack);
  const auto& schema = handle.schema();
  const Operator& op = operator_for(schema);
  auto arguments = torch::jit::last(*stack, schema.arguments().size());
  if (op.treatment == Treatment::kView || op.treatment == Treatment::kComposite) {
    bool is_dense = open_tape != nullptr;
    for (const auto& value : arguments)
      for_each_tensor(value, [&](const at::Tensor& tensor) { is_dense &= !hides_storages(tensor) && !tensor.is_quantized(); });
    if (is_dense) return handle.redispatchBoxed(keys, stack);
  } else if (op.treatment <= Treatment::kFactory) {
    // PyTorch hands the key, and not the tape, to the threads that it starts.
    // And TorchScript's tracer, which pauses in an op that it has seen, wants the ops inside any other.
    bool may_record = open_tape != nullptr && !c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::Tracer);
    if (may_record && BlockRoute(*open_tape, op, schema, *stack).record()) return;
  }
  if (open_tape != nullptr) ++open_tape->detours;
  if (open_tape != nullptr && open_tape->has_open_checks && (op.written || op.mutates)) {
    py::gil_scoped_acquire gil;
    wait_for_checks(*open_tape);
  }
  settle_for(op, arguments, true);
  c10::impl::ExcludeDispatchKeyGuard unrecorded(kBlockKey);
  handle.redispatchBoxed(keys, stack);
}

// Sees every op of every thread while a block holds memory, which is the one hook that PyTorch has
// for that. Outside such times it is not installed, and costs nothing.
struct Observer {
  // Composite kernels that read tensors through their addresses. They run above the key, so this is
  // the one place to take them out of the block.
  static inline auto& readers = *new std::unordered_set<std::string_view>;
  static inline at::CallbackHandle handle = 0;

  struct Outside : at::ObserverContext {
    c10::impl::ExcludeDispatchKeyGuard guard{kBlockKey};
  };

  static void prepare(const at::RecordFunction& call) {
    bool is_contested = false;
    {
      std::lock_guard guard(recording_lock);
      for (const auto& value : call.inputs())
        for_each_tensor(value, [&](const at::Tensor& tensor) {
          auto* storage = host_storage(tensor);
          is_contested |= hides_storages(tensor) || (storage && HostTape::obstacle(*storage, kUnknownAccess).second);
        });
    }
    auto name = is_contested ? call.operator_name() : std::nullopt;
    auto found = name ? c10::Dispatcher::singleton().findSchema(*name) : std::nullopt;
    if (!found) return;
    const Operator& op = operator_for(found->schema());
    c10::ArrayRef<c10::IValue> arguments(call.inputs().data(), call.inputs().size());
    if (op.treatment != Treatment::kView) settle_for(op, arguments, false);
  }

  // PyTorch would log an exception from here, and go on. The kernel then meets the storage's guard.
  static std::unique_ptr<at::ObserverContext> before_op(const at::RecordFunction& call) {
    bool records = is_recording();
    if (records && !readers.contains(call.name())) return nullptr;
    if (records) ++open_tape->detours;
    try {
      if (HostTape::is_in_use()) prepare(call);
    } catch (py::error_already_set& error) {
      py::gil_scoped_acquire gil;
      if (error.matches(PyExc_KeyboardInterrupt)) PyErr_SetInterrupt();
      else throw;
    }
    return records ? std::make_unique<Outside>() : nullptr;
  }

  // The caller holds the GIL.
  static void update() {
    bool is_needed = HostTape::is_in_use();
    for (const HostTape* tape : HostTape::all) is_needed |= tape->is_open;
    if (is_needed && handle == 0)
      handle = at::addGlobalCallback(at::RecordFunctionCallback(before_op).needsInputs(true).scopes({at::RecordScope::FUNCTION}));
    if (!is_needed && handle != 0) at::removeCallback(std::exchange(handle, 0));
  }
};

// `with defer_and_fuse():`. No Ctrl-C can come between its steps, as it could in Python.
struct Scope {
  static inline thread_local Words outer_modes;
  py::object find_tape;  // gives one that is not open, or None if ops must run at once

  static void set_mode(int64_t mode) {
    auto number = std::make_shared<c10::SafePyObject>(PyLong_FromLongLong(mode), interpreter);
    at::impl::ThreadLocalPythonObjects::set(kModeKey, std::move(number));
  }

  static void stop_recording() {
    open_tape = nullptr;
    c10::impl::tls_set_dispatch_key_included(kBlockKey, false);
  }

  void enter() {
    if (outer_modes.empty()) {
      HostTape* tape;
      do tape = find_tape().cast<HostTape*>();
      while (tape != nullptr && std::exchange(tape->is_open, true));
      open_tape = tape;
      c10::impl::tls_set_dispatch_key_included(kBlockKey, tape != nullptr);
      Observer::update();
    }
    outer_modes.push_back(local_setting(kModeKey));
    set_mode(kDeferAndFuse);
  }

  void exit() {
    TORCH_CHECK(!outer_modes.empty(), "A defer_and_fuse block must end on the thread that began it.");
    set_mode(outer_modes.back());
    outer_modes.pop_back();
    HostTape* tape = open_tape;
    if (!outer_modes.empty() || tape == nullptr) return;
    stop_recording();
    // The first attempt reports a failure or takes a Ctrl-C, and the second gets past it. What
    // even that leaves pending stays guarded, and is finished when it is used.
    std::exception_ptr first;
    for (int attempt = 0; attempt == 0 || (attempt == 1 && first); ++attempt) {
      try {
        tape->frontend.attr("close")();
      } catch (...) {
        if (!first) first = std::current_exception();
      }
    }
    tape->is_open = false;
    Observer::update();
    if (first) std::rethrow_exception(first);
  }
};

}  // namespace deferfuse
