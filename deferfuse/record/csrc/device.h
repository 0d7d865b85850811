// The device's storages and tapes, and what PyTorch asks of a device that Python cannot register.
#pragma once

#include <ATen/core/CachingHostAllocator.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <torch/csrc/autograd/graph_task.h>

#include <map>

#include "device_tape.h"
#include "generator.h"
#include "signature.h"

namespace deferfuse {

// The callbacks of deferfuse/frontends/device/registration.py. Leaked, like the tape.
inline py::handle callbacks;
inline std::atomic<bool> active{false};

template <typename Result = void, typename... Arguments>
Result call_python(const char* name, Arguments&&... arguments) {
  py::gil_scoped_acquire gil;
  py::object result = callbacks.attr(name)(std::forward<Arguments>(arguments)...);
  if constexpr (!std::is_void_v<Result>) return result.cast<Result>();
}

// Starts the runtime on first use. Also raises in a forked child, which clears `active`.
inline void ensure_active() {
  if (C10_UNLIKELY(!active.load(std::memory_order_acquire))) call_python("activate");
}

inline void check_index(c10::DeviceIndex index) {
  TORCH_CHECK(index <= 0 || call_python<bool>("identity.is_own_index", int(index)), "tpu:", int(index),
              " does not exist: a process has one device, tpu:0.");
}

// Never destroyed: storages may die after static destructors have run.
inline DeviceTape& first_tape = *new DeviceTape;

inline thread_local DeviceTape* claimed_tape = nullptr;
inline const std::string kTapeKey = "deferfuse.tape";

// Null for a thread that has not used the device.
inline DeviceTape* find_own_tape() {
  if (claimed_tape != nullptr) return claimed_tape;
  // Autograd's thread works for the one that called backward, whose settings it has been given.
  if (int64_t address = local_setting(kTapeKey); address >= 0) return reinterpret_cast<DeviceTape*>(address);
  return torch::autograd::get_current_graph_task_id() == -1 ? nullptr : &first_tape;
}

// Takes the tape of a thread that has ended, or a new one.
inline DeviceTape& claim_tape() {
  struct Claim {
    DeviceTape* tape = nullptr;
    ~Claim() { if (tape != nullptr) tape->is_claimed = false; }
  };
  static auto& tapes = *new std::vector<DeviceTape*>{&first_tape};  // under the GIL
  thread_local Claim lasting;
  py::gil_scoped_acquire gil;
  auto unclaimed = std::find_if(tapes.begin(), tapes.end(), [](DeviceTape* tape) { return !tape->is_claimed; });
  Claim claim{unclaimed == tapes.end() ? tapes.emplace_back(new DeviceTape) : *unclaimed};
  DeviceTape& tape = *claim.tape;
  tape.is_claimed = true;
  call_python("frontend.adopt", py::cast(&tape, py::return_value_policy::reference));
  // The first goes without the setting, since looking for the mode is quickest when there is none.
  if (&tape != &first_tape) {
    // The tape keeps the object, so a thread that ends need not take the GIL to free it.
    if (!tape.address) tape.address = std::make_shared<c10::SafePyObject>(PyLong_FromVoidPtr(&tape), interpreter);
    at::impl::ThreadLocalPythonObjects::set(kTapeKey, tape.address);
  }
  std::swap(claim.tape, lasting.tape);
  return *(claimed_tape = &tape);
}

inline DeviceTape& own_tape() {
  ensure_active();
  DeviceTape* tape = find_own_tape();
  return C10_LIKELY(tape != nullptr) ? *tape : claim_tape();
}

struct Allocator final : c10::DeviceAllocator {
  // Libraries compare data_ptr() to find shared tensors, so each storage gets its own range.
  // The addresses are not canonical and nothing may read them.
  std::atomic<uintptr_t> next_address{uintptr_t(1) << 60};

  static void free_cell(void* context) { DeviceTape::bury(static_cast<DeviceCell*>(context)); }

  c10::DataPtr allocate(size_t bytes) override {
    ensure_active();
    DeviceCell* cell = DeviceTape::create();
    cell->bytes = bytes;
    cell->type.shape = {int64_t(bytes)};
    auto address = next_address.fetch_add((bytes + 127) & ~size_t(63), std::memory_order_relaxed);
    cell->address = bytes ? reinterpret_cast<void*>(address) : nullptr;
    return {const_cast<void*>(cell->address), cell, free_cell, kDevice};
  }
  void copy_data(void*, const void*, size_t) const override {
    TORCH_CHECK_NOT_IMPLEMENTED(false, "The memory of a tpu tensor cannot be copied by address.");
  }
  bool initialized() override { return active; }
  void emptyCache(c10::MempoolId_t) override { if (active) call_python("memory.empty_cache"); }
  // PjRt keeps a buffer until the launches that use it are done.
  void recordStream(const c10::DataPtr&, c10::Stream) override {}

  // A storage is not memory until its value has a buffer, which only the runtime knows.
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex index) override {
    check_index(index);
    auto words = call_python<Words>("memory.statistics");
    c10::CachingDeviceAllocator::DeviceStats stats;
    auto word = words.begin();
    for (auto* group : {&stats.allocated_bytes, &stats.reserved_bytes}) {
      auto& all = (*group)[0];
      for (int64_t* field : {&all.current, &all.peak, &all.allocated, &all.freed}) *field = *word++;
    }
    stats.active_bytes = stats.requested_bytes = stats.allocated_bytes;
    stats.active[0].current = stats.allocation[0].current = *word;
    return stats;
  }
  void resetAccumulatedStats(c10::DeviceIndex index) override {
    check_index(index);
    call_python("memory.reset_totals");
  }
  void resetPeakStats(c10::DeviceIndex index) override {
    check_index(index);
    call_python("memory.reset_peak");
  }
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex index) override {
    check_index(index);
    return call_python<std::pair<size_t, size_t>>("memory.free_and_total");
  }
};
inline Allocator& allocator = *new Allocator;

inline Cell* find_cell(const c10::Storage& storage) {
  if (!storage) return nullptr;
  const auto& pointer = storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks();
  if (Cell* cell = pointer.cast_context<DeviceCell>(Allocator::free_cell)) return cell;
  return pointer.device().type() == kType ? DeviceTape::at(pointer.get()) : nullptr;
}

constexpr auto kPartOfStorage = "A part of a tpu storage cannot be used by its address. Use a view of the tensor.";

inline Cell& cell_of(const c10::Storage& storage) {
  Cell* cell = find_cell(storage);
  TORCH_CHECK(cell != nullptr, kPartOfStorage);
  return *cell;
}

inline Cell* DeviceTape::cell_for(const at::TensorBase& tensor) {
  return find_cell(tensor.unsafeGetTensorImpl()->unsafe_storage());
}

inline std::pair<at::Tensor, Cell*> DeviceTape::allocate(const Fresh& fresh) {
  auto memory = allocator.allocate(fresh.bytes);
  auto* cell = static_cast<DeviceCell*>(memory.get_context());
  return {fresh.on(std::move(memory), &allocator, c10::DispatchKey::PrivateUse1), cell};
}

// PjRt stages transfers itself, so pinned memory is ordinary memory that remembers its name.
struct PinnedAllocator final : at::HostAllocator {
  static inline std::mutex lock;
  static inline auto& blocks = *new std::map<const char*, std::pair<size_t, c10::DataPtr>>;

  c10::DataPtr allocate(size_t bytes) override {
    auto block = c10::GetDefaultCPUAllocator()->allocate(std::max<size_t>(bytes, 1));
    void* address = block.get();
    std::lock_guard guard(lock);
    blocks.emplace(static_cast<char*>(address), std::pair{bytes, std::move(block)});
    auto free_block = [](void* address) {
      std::lock_guard guard(lock);
      blocks.erase(static_cast<char*>(address));
    };
    return {address, address, free_block, c10::kCPU};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
  // It caches nothing, and an unfinished copy keeps its tensor alive.
  bool record_event(void*, void*, c10::Stream) override { return true; }
  void empty_cache() override {}
  at::HostStats get_stats() override { return {}; }
  void reset_accumulated_stats() override {}
  void reset_peak_stats() override {}

  static bool holds(const char* address) {
    std::lock_guard guard(lock);
    auto after = blocks.upper_bound(address);
    if (after == blocks.begin()) return false;
    const auto& [start, block] = *--after;
    return address < start + std::max<size_t>(block.first, 1);
  }
};
inline PinnedAllocator& pinned_allocator = *new PinnedAllocator;

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return active; }
  c10::DeviceIndex deviceCount() const override { return 1; }
  c10::DeviceIndex getCurrentDevice() const override { return 0; }
  void setCurrentDevice(c10::DeviceIndex index) const override { check_index(index); }
  c10::DeviceIndex exchangeDevice(c10::DeviceIndex index) const override { return check_index(index), 0; }
  c10::DeviceIndex maybeExchangeDevice(c10::DeviceIndex index) const override { return exchangeDevice(index); }
  c10::Device getDeviceFromPtr(void*) const override { return kDevice; }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex) const override { return default_generator; }
  at::Generator getNewGenerator(c10::DeviceIndex) const override { return at::make_generator<Generator>(); }
  bool isPinnedPtr(const void* data) const override {
    return PinnedAllocator::holds(static_cast<const char*>(data));
  }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    at::Tensor whole = at::detail::make_tensor_base<c10::TensorImpl>(
        c10::Storage(storage), kKeys, caffe2::TypeMeta::Make<uint8_t>());
    whole.unsafeGetTensorImpl()->set_sizes_contiguous({int64_t(storage.nbytes())});
    call_python("storages.resize_whole", whole, bytes);
  }
};

}  // namespace deferfuse
