// The pending region, and the cell through which each storage points at its value.
//
// Nothing here touches Python, so the lock is never held while waiting for the GIL.
#pragma once

#include <ATen/core/Tensor.h>
#include <torch/csrc/utils/pybind.h>

#include <atomic>
#include <memory>
#include <mutex>
#include <numeric>
#include <unordered_map>
#include <vector>

#include "origins.h"

namespace deferfuse {

using Sizes = c10::SmallVector<int64_t, 5>;

// These mirror deferfuse/graph/region.py and deferfuse/graph/cuts.py.
constexpr int64_t kUninitialized = -1;
constexpr int64_t kFirstInput = -2;
constexpr int64_t kHostMemory = -2;
constexpr char kLiveState = 2;
constexpr int64_t kFirstCheckpoint = 128;
constexpr int64_t kReach = 64;
enum Cue { kNone, kCheckpoint, kArrived, kDiverged, kNewStep, kFull, kBundle, kLeftovers, kBegun };

// Guards every tape, every cell and the table of plans.
inline std::mutex& recording_lock = *new std::mutex;

// The shape and dtype of the array that holds a storage's bytes.
struct ArrayType {
  Sizes shape;
  c10::ScalarType dtype = c10::ScalarType::Byte;

  // Values keep their shape: a storage is an array of the sizes of a tensor that covers it.
  static std::optional<ArrayType> covered_by(const at::TensorBase& tensor, int64_t bytes) {
    if (!tensor.is_non_overlapping_and_dense() || int64_t(tensor.nbytes()) != bytes) return std::nullopt;
    Sizes order(tensor.dim());
    std::iota(order.begin(), order.end(), 0);
    if (!tensor.is_contiguous())
      std::stable_sort(order.begin(), order.end(), [&](auto a, auto b) { return tensor.stride(a) > tensor.stride(b); });
    for (int64_t& axis : order) axis = tensor.size(axis);
    return ArrayType{order, tensor.scalar_type()};
  }

  static ArrayType of(const at::TensorBase& tensor, int64_t bytes) {
    auto type = covered_by(tensor, bytes);
    auto is_alike = [&](const at::TensorBase& base) {
      return base.dtype() == tensor.dtype() && base.layout() == c10::kStrided && !base.is_nested();
    };
    if (!type && tensor.is_view() && is_alike(tensor._base())) type = covered_by(tensor._base(), bytes);
    if (type) return *type;
    int64_t width = tensor.itemsize();
    return bytes % width ? ArrayType{{bytes}} : ArrayType{{bytes / width}, tensor.scalar_type()};
  }
};

struct Tape;

// What one tape knows of a cell.
struct Use {
  Tape* tape = nullptr;
  int64_t input = -1;  // its number among the region's inputs
  int64_t touched = -kReach;
};

// Several threads' tapes may read one cell. It is itself the use by the first that met it.
struct Cell : Use {
  ArrayType type;
  int64_t bytes = 0;
  int64_t value = 0;     // its id in the runtime's table, or 0
  int64_t pending = -1;  // its number among the values of the writer's region
  Tape* writer = nullptr;
  uint64_t call = 0;     // the last call that met it, and as which operand
  int64_t operand = 0;
  bool is_state = false;  // an optimizer's, which as a rule nothing but its step touches
  std::vector<Use> other_uses;
  Source source;  // of its value, if the host may know something of that

  C10_ALWAYS_INLINE Use& use_by(Tape* user) {
    if (tape == nullptr) tape = user;
    return C10_LIKELY(tape == user) ? *this : other_use_by(user);
  }

  C10_NOINLINE Use& other_use_by(Tape* user) {
    for (Use& use : other_uses) if (use.tape == user) return use;
    return other_uses.emplace_back(Use{user});
  }
};

// A tensor that a plan makes.
struct Fresh {
  ArrayType type;
  Sizes sizes, strides;
  caffe2::TypeMeta dtype;
  size_t bytes;

  at::Tensor on(c10::DataPtr memory, c10::Allocator* allocator, c10::DispatchKey key) const {
    auto storage = c10::make_intrusive<c10::StorageImpl>(c10::StorageImpl::use_byte_size_t(), bytes, std::move(memory),
                                                         allocator, true);
    return on(c10::Storage(std::move(storage)), c10::DispatchKeySet(key));
  }

  at::Tensor on(c10::Storage storage, c10::DispatchKeySet keys) const {
    auto tensor = at::detail::make_tensor_base<c10::TensorImpl>(std::move(storage), keys, dtype);
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
    return tensor;
  }
};

// Host memory that a launch reads as one of its inputs.
struct Loan {
  int64_t id;
  const void* address;
  ArrayType type;
};

// What a cut hands to Python.
struct Cut {
  std::string fingerprint;
  Words inputs, dropped, consumed, numbers, offsets, lines, op_lines, replaced, overwritten;
  int64_t made_bytes, updated_bytes;
  std::vector<Loan> loans;
  PyObject* collective;
};

// How long a tape's lists were after one of its entries.
struct Lengths {
  uint32_t program, numbers, offsets, lines, values, inputs;
};

// The pending ops of one thread, or one block. A subclass says where its storages keep their cells.
struct Tape {
  virtual ~Tape() = default;

  // Null for a tensor that cannot be an operand here.
  virtual Cell* cell_for(const at::TensorBase& tensor) = 0;
  virtual std::pair<at::Tensor, Cell*> allocate(const Fresh& fresh) = 0;
  // Whether a 0-dim CPU tensor is an operand. Otherwise it is read as a number.
  virtual bool holds(const at::TensorBase&, bool written) { return false; }
  // Whether the tensor's memory may be used with no more ado: nobody else holds or shares it.
  virtual bool is_own(const at::TensorBase&) { return true; }
  // Releases the cells of storages that have died.
  virtual void sweep() {}
  virtual bool is_live(Cell&) { return true; }
  // Gives a cell that has no value one, if its storage holds something all the same.
  virtual void borrow(Cell&) {}
  virtual void note_write(Cell&) {}
  // What a write would replace, as `Region.replaced` has it.
  virtual int64_t contents_of(Cell& cell) { return cell.pending >= 0 ? cell.pending : cell.value != 0 ? -cell.value : kUninitialized; }
  virtual Source source_of(Cell& cell) {
    return cell.pending < 0 && cell.value == 0 ? Source{nullptr, Source::kUnwritten} : cell.source;
  }

  py::handle frontend = Py_None;  // a deferfuse.record.frontend.Frontend, which outlives the tape's use
  int64_t kind = 0;     // tapes of one kind answer a signature alike
  c10::DeviceType device = c10::kPrivateUse1;
  bool is_scratch = false;  // it is never cut, so it asks for every plan and draws nothing
  bool donates = true;

  Words program, numbers, offsets, lines, op_lines, tokens, inputs, replaced, overwritten;
  std::vector<Lengths> ends;
  Words own_dropped, *dropped = &own_dropped;  // tapes that share cells share this too
  std::vector<Cell*> value_cells, input_cells;  // null once the storage has moved on
  Words cells_met;                              // the address of each input's cell, which may be gone
  int64_t pending = 0, recorded = 0;
  int64_t detours = 0;  // calls that did more, or less, than repeat a known plan
  int64_t made_bytes = 0, updated_bytes = 0;  // of new tensors, and of launched values that are updated in place
  double seconds = 0;                         // that the device is expected to take
  // What launches the region if it holds a collective, and what the next collective is to bring.
  PyObject *collective = nullptr, *next_collective = nullptr;
  bool has_open_checks = false;  // that were left to the device, and have not been waited for

  // What the cut policy goes by.
  Words expected;
  size_t matched = 0;
  int64_t checkpoint = kFirstCheckpoint;
  bool after_backward = false, has_leftovers = false, cues_next_op = false;
  int64_t upload_count = 0, held_bytes = 0, most_held_bytes = INT64_MAX;
  Words bundle_sources;
  int64_t bundled_ops = 0, bundled_weight = 0;

  // Values that no storage points at, and how many tapes besides one still have each as an input.
  static inline auto& sharers = *new std::unordered_map<int64_t, int64_t>;

  void release(Cell& cell) { release(cell, *dropped); }

  void release(Cell& cell, Words& unread) {
    if (cell.pending >= 0) {
      cell.writer->value_cells[cell.pending] = nullptr;
    } else if (cell.value != 0) {
      int64_t readers = let_go(cell);
      for (Use& use : cell.other_uses) readers += let_go(use);
      if (readers == 0) unread.push_back(cell.value);
      if (C10_UNLIKELY(readers > 1)) sharers[cell.value] = readers - 1;
    }
    cell.value = 0;
    cell.pending = -1;
    cell.source = {};
  }

  static bool let_go(Use& use) {
    if (use.input < 0) return false;
    use.tape->input_cells[std::exchange(use.input, -1)] = nullptr;
    return true;
  }

  // Regions are launched in the order of their cuts, so the last to be cut may consume the value.
  static bool leave_to_another(int64_t value) {
    auto found = sharers.empty() ? sharers.end() : sharers.find(value);
    if (found == sharers.end()) return false;
    if (--found->second == 0) sharers.erase(found);
    return true;
  }

  // The cell must not be pending on another tape.
  int64_t read(Cell& cell) {
    if (cell.pending >= 0) return cell.pending;
    if (cell.value == 0) borrow(cell);
    if (cell.value == 0) return kUninitialized;
    Use& use = cell.use_by(this);
    if (use.input < 0) {
      use.input = inputs.size();
      inputs.push_back(cell.value);
      input_cells.push_back(&cell);
      cells_met.push_back(reinterpret_cast<intptr_t>(&cell));
    }
    return kFirstInput - use.input;
  }

  // Numbers the next values, which have no storage yet, and returns the first.
  int64_t add_values(int64_t count) {
    for (int64_t added = 0; added < count; ++added) value_cells.push_back(nullptr), replaced.push_back(kUninitialized);
    return value_cells.size() - count;
  }

  void write(Cell& cell, const ArrayType& type, int64_t value) {
    replaced[value] = contents_of(cell);
    if (cell.value != 0 && donates && cell.use_by(this).input >= 0) updated_bytes += cell.bytes;
    note_write(cell);
    release(cell, overwritten);
    cell.type = type;
    cell.pending = value;
    cell.writer = this;
    cell.use_by(this).touched = recorded;
    value_cells[value] = &cell;
  }

  void end_entry() {
    ends.push_back({uint32_t(program.size()), uint32_t(numbers.size()), uint32_t(offsets.size()),
                    uint32_t(lines.size()), uint32_t(value_cells.size()), uint32_t(inputs.size())});
    ++recorded, ++pending, ++matched;
  }

  // The count of entries ever recorded, just after the one that makes this pending value.
  int64_t place_after(int64_t value) const {
    auto entry = std::partition_point(ends.begin(), ends.end(), [&](const Lengths& end) { return end.values <= value; });
    return recorded - (ends.end() - entry) + 1;
  }

  // Notes memory that the pending ops will keep alive. A cut would not free what came before them.
  void hold(int64_t bytes) { held_bytes = pending > 0 ? held_bytes + bytes : 0; }

  bool keeps_at_most(int64_t bytes) const {
    return std::none_of(value_cells.rbegin(), value_cells.rend(), [&](Cell* cell) { return cell && (bytes -= cell->bytes) < 0; });
  }

  // Whether Python should consider a cut before the op with this token.
  Cue cue(int64_t token, bool starts_forward, bool is_bundle) const {
    if (after_backward && starts_forward) return kNewStep;
    if (has_leftovers && starts_forward) return kLeftovers;
    if (held_bytes > most_held_bytes && pending > 0) return kFull;
    if (expected.empty() && pending >= checkpoint) return kCheckpoint;
    if (!expected.empty() && matched >= expected.size()) return kArrived;
    if (!expected.empty() && expected[matched] != token) return kDiverged;
    if (is_bundle && bundled_ops > 0) return kBundle;
    return cues_next_op ? kBegun : kNone;
  }

  // Ends the region. Its live values get consecutive ids from `first`.
  virtual void cut(int64_t first, Cut& cut) {
    program.push_back(pending);
    cut.fingerprint.assign(reinterpret_cast<const char*>(program.data()), (program.size() - 1) * 8);
    for (Cell* cell : value_cells) {
      cut.fingerprint.push_back(cell == nullptr ? 0 : cell->is_state ? kLiveState : 1);
      if (cell == nullptr) continue;
      cell->pending = -1;
      cell->value = first++;
    }
    cut.consumed.clear();
    cut.dropped.swap(*dropped);
    dropped->clear();
    for (size_t index = 0; index < inputs.size(); ++index) {
      bool is_last = input_cells[index] == nullptr && !leave_to_another(inputs[index]);
      cut.fingerprint.push_back(donates && is_last);
      if (is_last) cut.consumed.push_back(inputs[index]);
      else if (input_cells[index] != nullptr) input_cells[index]->use_by(this).input = -1;
    }
    cut.fingerprint.append(reinterpret_cast<const char*>(&program.back()), 8);
    // Swapping keeps both sides' capacity, so a steady loop allocates nothing.
    for (auto [from, to] : {std::pair{&inputs, &cut.inputs}, {&numbers, &cut.numbers}, {&offsets, &cut.offsets},
                            {&lines, &cut.lines}, {&op_lines, &cut.op_lines}, {&replaced, &cut.replaced},
                            {&overwritten, &cut.overwritten}}) {
      to->swap(*from);
      from->clear();
    }
    cut.made_bytes = std::exchange(made_bytes, 0);
    cut.updated_bytes = std::exchange(updated_bytes, 0);
    cut.loans.clear();
    cut.collective = std::exchange(collective, nullptr);
    for (auto* words : {&program, &tokens, &expected, &bundle_sources, &cells_met}) words->clear();
    ends.clear();
    value_cells.clear();
    input_cells.clear();
    seconds = pending = upload_count = held_bytes = bundled_ops = bundled_weight = 0;
    checkpoint = kFirstCheckpoint;
    after_backward = has_leftovers = false;
  }
};

}  // namespace deferfuse
