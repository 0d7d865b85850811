// Sees the ops on pinned memory that a copy has yet to fill, through whichever tensor they reach it.
#pragma once

#include <ATen/record_function.h>

#include <unordered_set>

#include "device.h"
#include "host_tape.h"

namespace deferfuse::downloads {

inline auto& awaited = *new std::unordered_set<const c10::StorageImpl*>;  // under the recording lock
inline at::CallbackHandle handle = 0;

inline std::unique_ptr<at::ObserverContext> before_op(const at::RecordFunction& call) {
  bool is_awaited = false, is_transfer = false;
  {
    std::lock_guard guard(recording_lock);
    for (const auto& value : call.inputs())
      for_each_tensor(value, [&](const at::Tensor& tensor) {
        is_transfer |= tensor.is_privateuseone();
        is_awaited |= awaited.contains(host_storage(tensor));
      });
  }
  // A transfer takes its turn among the copies by itself.
  bool is_exempt = (is_transfer && std::string_view(call.name()) == "aten::copy_") ||
                   std::string_view(call.name()) == "aten::is_pinned";
  if (is_awaited && !is_exempt && active) call_python("downloads.before_op");
  return nullptr;
}

// For an entry point that is no op. The caller holds the GIL.
inline void before_use(const c10::StorageImpl* storage) {
  std::unique_lock guard(recording_lock);
  if (!awaited.contains(storage) || !active) return;
  guard.unlock();
  call_python("downloads.before_op");
}

// The caller holds the GIL, and keeps the tensor alive. With none, nothing is awaited any more.
inline void await(const std::optional<at::Tensor>& tensor) {
  {
    std::lock_guard guard(recording_lock);
    if (tensor) awaited.insert(host_storage(*tensor));
    else awaited.clear();
  }
  if (tensor && handle == 0)
    handle = at::addGlobalCallback(at::RecordFunctionCallback(before_op).needsInputs(true).scopes({at::RecordScope::FUNCTION}));
  if (!tensor && handle != 0) at::removeCallback(std::exchange(handle, 0));
}

}  // namespace deferfuse::downloads
