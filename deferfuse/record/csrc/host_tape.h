// The tape of a `defer_and_fuse` block, whose operands are ordinary CPU storages.
//
// A storage that has a cell is guarded. It is *stale* while its memory is behind its value, and
// any access throws. Otherwise its memory is lent to launches, and a write must wait for them.
// Whatever is about to use the memory calls `settle` first.
#pragma once

#include <ATen/core/ivalue.h>
#include <c10/core/CPUAllocator.h>

#include <unordered_map>

#include "plan.h"
#include "storage_guards.h"

namespace deferfuse {

// Where the ids of a region's loans begin, in its block of ids. deferfuse/graph/region.py has it.
constexpr int64_t kFirstLoan = int64_t(1) << 23;
// A smaller result is copied, so that it does not keep a device buffer's bookkeeping alive.
constexpr int64_t kLeastAdopted = 1 << 16;

enum class Access { kRead, kWrite };

struct HostCell : Cell {
  c10::Storage storage;
  const char* address = nullptr;  // null for a result that has no memory yet
  bool stale = false, in_file = false;
  std::shared_ptr<Origin> lent;  // stands for what the memory holds, until that changes

  void end_loan() { if (lent) std::exchange(lent, nullptr)->memory = nullptr; }

  guards::Storage& memory() const { return *storage.unsafeGetStorageImpl(); }
  bool is_in_region() const { return pending >= 0 || input >= 0; }
};

// Letting go of a storage may take the GIL, so it is done once the lock is released.
using Released = std::vector<c10::Storage>;

struct HostTape final : Tape {
  static inline auto& all = *new std::vector<HostTape*>;  // never destroyed: blocks take turns with them
  static inline std::atomic<int64_t> cell_count{0};
  static bool is_in_use() { return cell_count.load(std::memory_order_relaxed) > 0; }

  std::unordered_map<guards::Storage*, HostCell> cells;
  std::vector<HostCell*> file_cells;
  std::vector<Loan> loans;  // with input numbers for ids, until the cut
  // From a cut until Python has seen its launch through. The launch may read these dead storages.
  bool is_launching = false;
  Released retired;
  bool is_open = false;

  HostTape() {
    kind = 1;
    device = c10::kCPU;
    donates = false;  // its inputs are the user's memory
    std::lock_guard guard(recording_lock);
    all.push_back(this);
  }

  HostCell* find(guards::Storage* storage) {
    auto found = cells.find(storage);
    return found == cells.end() ? nullptr : &found->second;
  }

  static size_t holders(guards::Storage* storage) {
    return std::count_if(all.begin(), all.end(), [&](HostTape* tape) { return tape->cells.contains(storage); });
  }

  static bool is_stale(guards::Storage& storage) { return storage.*guards::refusal_flag(); }

  HostCell& add(const c10::Storage& storage) {
    HostCell& cell = cells[storage.unsafeGetStorageImpl()];
    cell.storage = storage;
    cell.bytes = storage.nbytes();
    ++cell_count;
    return cell;
  }

  Cell* cell_for(const at::TensorBase& tensor) override {
    if (HostCell* cell = find(tensor.storage().unsafeGetStorageImpl())) return cell;
    HostCell& cell = add(tensor.storage());
    cell.type = ArrayType::of(tensor, cell.bytes);
    cell.address = static_cast<const char*>(guards::pointer_of(cell.memory()).get());
    cell.in_file = guards::owner_of(cell.memory()) == guards::Owner::kFile;
    if (cell.in_file) file_cells.push_back(&cell);
    guards::watch_writes(cell.memory(), true);
    return &cell;
  }

  std::pair<at::Tensor, Cell*> allocate(const Fresh& fresh) override {
    auto tensor = fresh.on(c10::DataPtr(nullptr, c10::kCPU), c10::GetCPUAllocator(), c10::DispatchKey::CPU);
    return {tensor, &add(tensor.storage())};
  }

  bool holds(const at::TensorBase& tensor, bool written) override {
    return written || is_stale(*tensor.storage().unsafeGetStorageImpl());
  }

  bool is_own(const at::TensorBase& tensor) override {
    auto& storage = *tensor.storage().unsafeGetStorageImpl();
    if (storage.device_type() != c10::kCPU || obstacle(storage, Access::kWrite, this).second != nullptr) return false;
    HostCell* cell = find(&storage);
    return cell != nullptr ? !cell->in_file : guards::owner_of(storage) == guards::Owner::kItself;
  }

  void borrow(Cell& cell) override {
    loans.push_back({int64_t(inputs.size()), static_cast<HostCell&>(cell).address, cell.type});
    cell.value = kFirstLoan;
    hold(cell.bytes);
  }

  void note_write(Cell& written) override {
    auto& cell = static_cast<HostCell&>(written);
    if (!std::exchange(cell.stale, true)) guards::refuse_access(cell.memory());
  }

  int64_t contents_of(Cell& cell) override {
    auto& host = static_cast<HostCell&>(cell);
    return host.stale || host.address == nullptr ? Tape::contents_of(cell) : kHostMemory;
  }

  Source source_of(Cell& cell) override {
    auto& host = static_cast<HostCell&>(cell);
    if (host.stale) return cell.source;
    if (!c10::isIntegralType(cell.type.dtype, true)) return {};
    if (!host.lent) (host.lent = Origin::leaf())->memory = &host.memory();
    return {host.lent};
  }

  void forget(HostCell& cell, Released& released) {
    cell.end_loan();
    release(cell);
    if (cell.in_file) std::erase(file_cells, &cell);
    guards::Storage* storage = &cell.memory();
    released.push_back(std::move(cell.storage));
    cells.erase(storage);
    --cell_count;
    if (holders(storage) == 0) guards::watch_writes(*storage, false);
  }

  template <typename Condition>
  void forget_if(Released& released, Condition condition) {
    for (auto next = cells.begin(); next != cells.end();)
      if (HostCell& cell = next++->second; condition(cell)) forget(cell, released);
  }

  // A cell holds its storage, which keeps lent memory alive. So death is looked for, not announced.
  bool is_live(Cell& cell) override {
    auto& host = static_cast<HostCell&>(cell);
    return guards::is_reachable(host.storage, all.size() > 1 ? holders(&host.memory()) : 1);
  }

  void retire_the_dead() {
    forget_if(retired, [&](HostCell& cell) { return !is_live(cell); });
  }

  void cut(int64_t first, Cut& cut) override {
    retire_the_dead();
    for (int64_t id = first + kFirstLoan; Loan & loan : loans) {
      if (input_cells[loan.id] != nullptr) input_cells[loan.id]->value = id;
      inputs[std::exchange(loan.id, id)] = id;
      ++id;
    }
    Tape::cut(first, cut);
    cut.loans.swap(loans);
    is_launching = true;
  }

  // Brings a stale storage's memory up to `data`, or with null leaves what it held. Returns
  // whether `data` has become its memory, for `owner` to be released with it.
  bool fill(HostCell& cell, void* data, PyObject* owner) {
    cell.end_loan();
    bool adopts = data && !cell.address && cell.bytes >= kLeastAdopted && reinterpret_cast<uintptr_t>(data) % 64 == 0;
    c10::DataPtr memory = adopts         ? c10::DataPtr(data, owner, guards::free_adopted, c10::kCPU)
                          : cell.address ? std::move(cell.memory()._mutable_data_ptr_no_checks())
                                         : c10::GetCPUAllocator()->allocate(cell.bytes);
    if (data != nullptr && data != memory.get() && cell.bytes) std::memcpy(memory.get(), data, cell.bytes);
    cell.address = static_cast<const char*>(memory.get());
    cell.stale = false;
    guards::allow_access(cell.memory(), std::move(memory));
    guards::watch_writes(cell.memory(), true);
    return adopts;
  }

  // For a value that failed. A storage keeps what it held, and a new one gets NaN, or else zeros.
  void give_up(HostCell& cell) {
    bool is_new = cell.address == nullptr;
    fill(cell, nullptr, nullptr);
    bool has_nan = c10::isFloatingType(cell.type.dtype) || c10::isComplexType(cell.type.dtype);
    if (is_new && cell.bytes) std::memset(const_cast<char*>(cell.address), has_nan ? 0xff : 0, cell.bytes);
    release(cell);
  }

  // A cell that stands in the way of this access, and its tape. `own` may go on using its cell.
  static std::pair<HostTape*, HostCell*> obstacle(guards::Storage& storage, Access access, HostTape* own = nullptr) {
    auto is_in_the_way = [&](HostCell* cell) { return cell != nullptr && (cell->stale || access == Access::kWrite); };
    auto* start = static_cast<const char*>(guards::pointer_of(storage).get());
    for (HostTape* tape : all) {
      if (HostCell* cell = tape == own ? nullptr : tape->find(&storage); is_in_the_way(cell)) return {tape, cell};
      if (tape->file_cells.empty() || guards::pointer_of(storage).get_context() == start) continue;
      for (HostCell* cell : tape->file_cells)
        if (start < cell->address + cell->bytes && cell->address < start + storage.nbytes() &&
            &cell->memory() != &storage && is_in_the_way(cell))
          return {tape, cell};
    }
    return {};
  }
};

// Makes the storage's memory fit to be read, or written. With `raises`, the caller can take the
// error of a launch; otherwise the block keeps it for its own thread.
inline void settle(guards::Storage& storage, Access access, bool raises = true, HostTape* own = nullptr) {
  while (HostTape::is_in_use()) {
    Released released;
    std::unique_lock guard(recording_lock);
    auto [tape, cell] = HostTape::obstacle(storage, access, own);
    // A forked child cannot launch. What another thread had pending at the fork stays guarded.
    if (cell == nullptr || (guards::is_forked && cell->stale)) return;
    if (guards::is_forked || (!cell->stale && !cell->is_in_region() && !tape->is_launching)) {
      tape->forget(*cell, released);
      continue;
    }
    auto key = reinterpret_cast<uintptr_t>(&cell->memory());
    guard.unlock();
    py::gil_scoped_acquire gil;
    tape->frontend.attr("settle")(key, raises);
  }
}

// Any native code may be the caller, and may not expect an exception. So an error stays with its
// block, and Ctrl-C is raised afterwards.
inline void guards::before_write(Storage* storage) {
  for (bool is_interrupted = false;; is_interrupted = true) {
    try {
      settle(*storage, Access::kWrite, false);
      return is_interrupted ? PyErr_SetInterrupt() : void();
    } catch (py::error_already_set& error) {
      py::gil_scoped_acquire gil;
      if (!error.matches(PyExc_KeyboardInterrupt)) throw;
    }
  }
}

// Where writes announce themselves, an op need not be taken for one.
constexpr Access kUnknownAccess = guards::kSeesWrites ? Access::kRead : Access::kWrite;

inline guards::Storage* host_storage(const at::TensorBase& tensor) {
  const auto* impl = tensor.unsafeGetTensorImpl();
  if (!tensor.defined() || !impl->unsafe_storage()) return nullptr;
  auto* storage = impl->unsafe_storage().unsafeGetStorageImpl();
  return storage->device_type() == c10::kCPU ? storage : nullptr;
}

// Sparse, nested and oneDNN tensors are made of others, which any op on them may touch.
inline bool hides_storages(const at::Tensor& tensor) {
  return tensor.defined() && (tensor.is_sparse() || tensor.unsafeGetTensorImpl()->is_sparse_compressed() ||
                              tensor.is_nested() || tensor.is_mkldnn());
}

inline void settle_everything(bool raises) {
  py::gil_scoped_acquire gil;
  for (size_t index = 0; index < HostTape::all.size(); ++index)
    HostTape::all[index]->frontend.attr("settle_all")(raises);
}

// Before a kernel uses the memory of its arguments. Bit n of `written` is argument n.
inline void settle_arguments(c10::ArrayRef<c10::IValue> arguments, uint64_t written, bool raises = true) {
  for (size_t index = 0; index < arguments.size() && HostTape::is_in_use(); ++index) {
    if (arguments[index].isStorage()) settle(*arguments[index].toStorage().unsafeGetStorageImpl(), kUnknownAccess, raises);
    for_each_tensor(arguments[index], [&](const at::Tensor& tensor) {
      Access access = index < 64 && written >> index & 1 ? Access::kWrite : kUnknownAccess;
      if (hides_storages(tensor)) settle_everything(raises);
      else if (auto* storage = host_storage(tensor)) settle(*storage, access, raises);
    });
  }
}

}  // namespace deferfuse
