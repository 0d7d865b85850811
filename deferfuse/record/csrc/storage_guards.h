// The guards that PyTorch lets a CPU storage have, and what can be told of who else reaches it.
// All that differs between its releases is here.
#pragma once

#include <ATen/MapAllocator.h>
#include <Python.h>
#include <c10/core/Storage.h>

namespace deferfuse::guards {

using Storage = c10::StorageImpl;

// From torch 2.13, a storage can run a function before it hands out a mutable address.
template <typename Any>
constexpr bool kHasMaterializer = requires(Any& storage) { storage.has_materializer(); };
constexpr bool kSeesWrites = kHasMaterializer<Storage>;

void before_write(Storage* storage);  // host_tape.h

template <typename Any = Storage>
void watch_writes(Any& storage, bool on) {
  if constexpr (kHasMaterializer<Any>) {
    if (on && !storage.has_materializer()) storage.set_materializer(before_write);
    if (!on) storage.clear_materializer();
  }
}

// torch 2.11 can set this flag and not clear it. An explicit instantiation may name a private member.
bool Storage::*refusal_flag();
template <bool Storage::*member>
struct RefusalFlag {
  friend bool Storage::*refusal_flag() { return member; }
};
template struct RefusalFlag<&Storage::throw_on_immutable_data_ptr_>;

// No hook runs before a read, so memory that is behind its value makes every access throw.
inline void refuse_access(Storage& storage) {
  storage.release_data_and_set_meta_custom_data_ptr_error_msg_(
      "This tensor is a pending result of deferfuse.defer_and_fuse(), and native code asked for its memory "
      "without calling an op. Call its data_ptr() first, or make this call outside the block.");
}

inline const c10::DataPtr& pointer_of(Storage& storage) { return storage._mutable_data_ptr_no_checks(); }

inline void allow_access(Storage& storage, c10::DataPtr memory) {
  storage.*refusal_flag() = false;
  storage.get_extra_meta().custom_data_ptr_error_msg_.reset();
  storage.set_data_ptr_noswap(std::move(memory));
}

// An export leaves no trace of its own. This message is shown only with the flag above.
inline const std::string kExported = "exported";
inline bool is_exported(Storage& storage) { return storage.get_extra_meta().custom_data_ptr_error_msg_ == kExported; }
inline void mark_exported(Storage& storage) { storage.get_extra_meta().custom_data_ptr_error_msg_ = kExported; }

// What frees a slice of a storage. Its context is the whole.
inline c10::DeleterFnPtr slice_deleter;

// A launch's result, which became a storage's memory. Its context is a NumPy array.
inline bool is_forked = false;
inline void free_adopted(void* array) {
  if (is_forked || !Py_IsInitialized()) return;
  auto state = PyGILState_Ensure();
  Py_DECREF(static_cast<PyObject*>(array));
  PyGILState_Release(state);
}

enum class Owner {
  kItself,
  kFile,   // a private mapping, of which other storages may be overlapping slices
  kOther,  // NumPy, DLPack or another process may read and write it at any time
};

inline Owner owner_of(Storage& storage) {
  const auto& pointer = pointer_of(storage);
  if (is_exported(storage)) return Owner::kOther;
  if (pointer.get_deleter() == slice_deleter)
    return owner_of(*static_cast<Storage*>(pointer.get_context())) == Owner::kFile ? Owner::kFile : Owner::kOther;
  if (const auto* mapping = at::MapAllocator::fromDataPtr(pointer))
    return mapping->flags() & (at::ALLOCATOR_MAPPED_SHARED | at::ALLOCATOR_MAPPED_SHAREDMEM) ? Owner::kOther : Owner::kFile;
  // `numpy()` does this, which covers the calls that came before deferfuse was imported.
  if (!storage.resizable() && storage.allocator() != nullptr) return Owner::kOther;
  bool is_allocated = pointer.get_context() == pointer.get() || pointer.get_deleter() == free_adopted;
  return is_allocated ? Owner::kItself : Owner::kOther;
}

// Whether anything holds the storage besides `ours` references. Its Python object, once made,
// holds it for good, and is held by it.
inline bool is_reachable(const c10::Storage& storage, size_t ours) {
  PyObject* object = storage.unsafeGetStorageImpl()->pyobj_slot()->load_pyobj();
  return storage.use_count() > ours + (object != nullptr && Py_REFCNT(object) == 1);
}

}  // namespace deferfuse::guards
