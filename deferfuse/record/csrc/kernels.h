// The device's kernels.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/SDPBackend.h>
#include <ATen/ops/_fused_sdp_choice_native.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/view_native.h>
#include <torch/library.h>

#include "device.h"
#include "host_tape.h"
#include "route.h"

// ATen/autocast_mode.h includes every operator's header, which would double the build time.
namespace at::autocast {
TORCH_API at::ScalarType get_autocast_dtype(at::DeviceType);
TORCH_API Tensor cached_cast(at::ScalarType, const Tensor&, c10::DeviceType);
}  // namespace at::autocast

namespace deferfuse {

inline at::Tensor with_array_type(at::Tensor tensor) {
  Cell& cell = cell_of(tensor.storage());
  cell.type = ArrayType::of(tensor, cell.bytes);
  return tensor;
}

inline void check_options(std::optional<c10::Device> device, std::optional<bool> pinned) {
  if (device) check_index(device->index());
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
}

inline at::Tensor empty(c10::IntArrayRef sizes, std::optional<c10::ScalarType> dtype, std::optional<c10::Layout>,
                        std::optional<c10::Device> device, std::optional<bool> pinned,
                        std::optional<c10::MemoryFormat> format) {
  check_options(device, pinned);
  return with_array_type(at::detail::empty_generic(sizes, &allocator, kKeys, c10::dtype_or_default(dtype), format));
}

inline at::Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides, std::optional<c10::ScalarType> dtype,
                                std::optional<c10::Layout>, std::optional<c10::Device> device,
                                std::optional<bool> pinned) {
  check_options(device, pinned);
  return with_array_type(
      at::detail::empty_strided_generic(sizes, strides, &allocator, kKeys, c10::dtype_or_default(dtype)));
}

inline void record_on_device(const Operator& op, const c10::FunctionSchema& schema, torch::jit::Stack& stack) {
  DeviceTape& tape = own_tape();
  // A number may be a block's pending result, and a compiled graph's call passes no other guard.
  if (HostTape::is_in_use()) settle_arguments(torch::jit::last(stack, schema.arguments().size()), 0);
  Mode mode = current_mode();
  if (Route(tape, op, schema, stack, mode == kDeferAndFuse).run() != Route::kRecorded) return;
  if (mode == kDeferAndFuse) return;
  py::gil_scoped_acquire_simple gil;
  PyObject* result = PyObject_CallNoArgs((mode == kDebug ? tape.after_debug_op : tape.after_strict_op).ptr());
  if (result == nullptr) throw py::error_already_set();
  if (py::reinterpret_steal<py::object>(result).ptr() == Py_True) tape.frontend.attr("cuts").attr("raise_at_call")();
}

// The kernel of an operator that was registered by name, which can remember its description.
struct NamedKernel final : c10::OperatorKernel {
  std::atomic<const Operator*> op{nullptr};

  void operator()(const c10::OperatorHandle& handle, c10::DispatchKeySet, torch::jit::Stack* stack) {
    // TorchScript's tracer pauses in an op that it has seen. Of any other, it wants the ops inside.
    constexpr auto kComposite = c10::DispatchKey::CompositeExplicitAutograd;
    if (C10_UNLIKELY(c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::Tracer)) &&
        handle.hasKernelForDispatchKey(kComposite))
      return handle.callBoxedForDispatchKey(kComposite, *stack);
    if (op.load() == nullptr) op = &operator_for(handle.schema());
    record_on_device(*op, handle.schema(), *stack);
  }
};

inline void fallback_kernel(const c10::OperatorHandle& handle, torch::jit::Stack* stack) {
  ensure_active();  // a factory may be the first use, and describing it calls Python
  record_on_device(operator_for(handle.schema()), handle.schema(), *stack);
}

// For operators whose CPU kernel looks only at metadata.
template <c10::DispatchKey key>
void metadata_kernel(const c10::OperatorHandle& handle, torch::jit::Stack* stack) {
  handle.callBoxedForDispatchKey(key, *stack);
}

// Attention takes the route that it takes on the CPU. But dropout does not send it to its decomposition,
// unless a transform, a subclass, forward mode or float64 needs that.
inline int64_t choose_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                                const std::optional<at::Tensor>& mask, double dropout, bool causal,
                                std::optional<double> scale, bool grouped) {
  auto is_plain = [](const at::Tensor& tensor) {
    auto keys = tensor.key_set();
    if (keys.has_any(c10::functorch_transforms_ks) || tensor._fw_grad(0).defined()) return false;
    if (tensor.scalar_type() == c10::kDouble) return false;
    if (!keys.has(c10::DispatchKey::Python)) return true;
    // torch.compile traces with these two subclasses.
    py::gil_scoped_acquire gil;
    std::string_view name = Py_TYPE(py::cast(tensor).ptr())->tp_name;
    return name == "FakeTensor" || name == "FunctionalTensor";
  };
  bool is_mapped = c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::FuncTorchVmapMode);
  bool is_whole = dropout > 0 && dropout <= 1 && !is_mapped && is_plain(query) && is_plain(key) &&
                  is_plain(value) && (!mask || !mask->defined() || is_plain(*mask));
  auto choice = at::native::_fused_sdp_choice_cpp(query, key, value, mask, is_whole ? 0 : dropout, causal, scale, grouped);
  return is_whole && choice == int(at::SDPBackend::flash_attention) ? int(at::SDPBackend::overrideable) : choice;
}

// Casts every floating tensor argument, then runs the operator. Python says which get which policy.
struct AutocastKernel final : c10::OperatorKernel {
  enum Policy { kLower, kFloat32, kWidest };
  explicit AutocastKernel(int policy) : policy(Policy(policy)) {}

  void operator()(const c10::OperatorHandle& handle, c10::DispatchKeySet, torch::jit::Stack* stack) {
    c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::DispatchKey::AutocastPrivateUse1);
    auto first = stack->end() - handle.schema().arguments().size();
    auto dtype = policy == kFloat32 ? c10::kFloat : at::autocast::get_autocast_dtype(kType);
    bool is_first = true;
    auto widen = [&](const at::Tensor& tensor) {
      bool counts = tensor.defined() && tensor.is_privateuseone() && tensor.is_floating_point();
      if (counts && tensor.scalar_type() != c10::kDouble) {
        dtype = is_first ? tensor.scalar_type() : c10::promoteTypes(dtype, tensor.scalar_type());
        is_first = false;
      }
      return tensor;
    };
    auto cast = [&](const at::Tensor& tensor) { return at::autocast::cached_cast(dtype, tensor, kType); };
    // A reduction is asked for a float32 result instead, unless the caller has named a dtype.
    if (auto named = handle.schema().argumentIndexWithName("dtype"); named && policy == kFloat32) {
      const auto& source = first->toTensor();
      bool is_narrow = source.is_privateuseone() && c10::isReducedFloatingType(source.scalar_type());
      if (is_narrow && first[*named].isNone()) first[*named] = dtype;
      return handle.callBoxed(stack);
    }
    if (policy == kWidest) for (auto value = first; value != stack->end(); ++value) map_tensors(*value, widen);
    for (auto value = first; value != stack->end(); ++value) map_tensors(*value, cast);
    handle.callBoxed(stack);
  }

  template <typename Function>
  static void map_tensors(c10::IValue& value, Function function) {
    if (value.isTensor()) value = function(value.toTensor());
    if (!value.isTensorList()) return;
    auto tensors = value.toTensorVector();
    for (auto& tensor : tensors) tensor = function(tensor);
    value = std::move(tensors);
  }

  const Policy policy;
};

}  // namespace deferfuse
