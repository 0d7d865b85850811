// Kernels that record nothing: allocation, views and autocast.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_fused_sdp_choice_native.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/view_native.h>
#include <torch/library.h>

#include <numeric>

#include "device.h"

// ATen/autocast_mode.h includes every operator's header, which would double the build time.
namespace at::autocast {
TORCH_API at::ScalarType get_autocast_dtype(at::DeviceType);
TORCH_API Tensor cached_cast(at::ScalarType, const Tensor&, c10::DeviceType);
}  // namespace at::autocast

namespace deferfuse {

// Values keep their shape: a new storage is an array of its first tensor's sizes, in memory order.
inline at::Tensor with_array_type(at::Tensor tensor) {
  Cell& cell = cell_of(tensor.storage());
  cell.type = {{cell.bytes / int64_t(tensor.itemsize())}, tensor.scalar_type()};
  if (!tensor.is_non_overlapping_and_dense()) return tensor;
  Sizes order(tensor.dim());
  std::iota(order.begin(), order.end(), 0);
  if (!tensor.is_contiguous())
    std::stable_sort(order.begin(), order.end(), [&](auto a, auto b) { return tensor.stride(a) > tensor.stride(b); });
  cell.type.shape.clear();
  for (int64_t axis : order) cell.type.shape.push_back(tensor.size(axis));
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

// For operators whose CPU kernel looks only at metadata.
inline void metadata_kernel(const c10::OperatorHandle& handle, torch::jit::Stack* stack) {
  handle.callBoxedForDispatchKey(c10::DispatchKey::CPU, *stack);
}

// Casts every floating tensor argument, then runs the operator. Python says which get which policy.
struct AutocastKernel final : c10::OperatorKernel {
  enum Policy { kLower, kFloat32, kWidest };
  explicit AutocastKernel(int policy) : policy(Policy(policy)) {}

  void operator()(const c10::OperatorHandle& handle, c10::DispatchKeySet, torch::jit::Stack* stack) {
    c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::DispatchKey::AutocastPrivateUse1);
    auto first = stack->end() - handle.schema().arguments().size();
    auto dtype = policy == kFloat32 ? c10::kFloat : at::autocast::get_autocast_dtype(kType);
    auto widen = [&](const at::Tensor& tensor) {
      if (tensor.defined() && tensor.is_privateuseone() && tensor.scalar_type() == c10::kFloat) dtype = c10::kFloat;
      return tensor;
    };
    auto cast = [&](const at::Tensor& tensor) { return at::autocast::cached_cast(dtype, tensor, kType); };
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
