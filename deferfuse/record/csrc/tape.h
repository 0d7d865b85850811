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
#include <vector>

namespace deferfuse {

using Words = std::vector<int64_t>;
using Sizes = c10::SmallVector<int64_t, 5>;

// These mirror deferfuse/graph/region.py and deferfuse/graph/cuts.py.
constexpr int64_t kUninitialized = -1;
constexpr int64_t kFirstInput = -2;
constexpr int64_t kFirstCheckpoint = 128;
constexpr int64_t kReach = 64;
enum Cue { kNone, kCheckpoint, kArrived, kDiverged, kNewStep, kFull, kBundle };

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
    if (!type && tensor.is_view() && tensor._base().dtype() == tensor.dtype()) type = covered_by(tensor._base(), bytes);
    if (type) return *type;
    int64_t width = tensor.itemsize();
    return bytes % width ? ArrayType{{bytes}} : ArrayType{{bytes / width}, tensor.scalar_type()};
  }
};

struct Cell {
  ArrayType type;
  int64_t bytes = 0;
  int64_t value = 0;     // its id in the runtime's table, or 0
  int64_t pending = -1;  // its number among the region's values
  int64_t input = -1;    // its number among the region's inputs
  int64_t touched = -kReach;
  uint64_t call = 0;     // the last call that met it, and as which operand
  int64_t operand = 0;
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
    auto tensor = at::detail::make_tensor_base<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(key), dtype);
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
  Words inputs, dropped, consumed, numbers, offsets, lines, op_lines, replaced;
  std::vector<Loan> loans;
  PyObject* collective;
};

// A place in the stream of ops, which is what an event is.
struct Mark {
  std::atomic<int64_t> region{-1};  // the first id of the last region before it, once that is cut
  std::atomic<double> reached{-1};  // when the device was seen to pass it, in seconds
  bool timed = false;
};

// One frontend's pending ops. A subclass says only where its storages keep their cells.
struct Tape {
  virtual ~Tape() = default;

  // Null for a tensor that cannot be an operand here.
  virtual Cell* cell_for(const at::TensorBase& tensor) = 0;
  virtual std::pair<at::Tensor, Cell*> allocate(const Fresh& fresh) = 0;
  // Whether a 0-dim CPU tensor is an operand. Otherwise it is read as a number.
  virtual bool holds(const at::TensorBase&, bool written) { return false; }
  // Releases the cells of storages that have died.
  virtual void sweep() {}
  virtual bool is_live(Cell&) { return true; }
  // Gives a cell that has no value one, if its storage holds something all the same.
  virtual void borrow(Cell&) {}
  virtual void note_write(Cell&) {}

  py::handle frontend;  // a deferfuse.record.route.Frontend, which outlives the tape's use
  int64_t kind = 0;     // tapes of one kind answer a signature alike
  bool is_scratch = false;  // it is never cut, so it asks for every plan and draws nothing
  bool donates = true;

  Words program, numbers, offsets, lines, op_lines, tokens, inputs, dropped;
  std::vector<Cell*> value_cells, input_cells;  // null once the storage has moved on
  int64_t pending = 0, recorded = 0;
  PyObject* collective = nullptr;  // what launches the region, if it holds one

  // What the cut policy goes by.
  Words expected;
  size_t matched = 0;
  int64_t checkpoint = kFirstCheckpoint;
  bool after_backward = false;
  int64_t held_bytes = 0, most_held_bytes = INT64_MAX;
  Words bundle_sources;
  int64_t bundled_ops = 0, bundled_weight = 0;

  std::shared_ptr<Mark> open_mark;  // shared by the events inside the pending region
  int64_t last_region = 0;

  void release(Cell& cell) {
    if (cell.pending >= 0) {
      value_cells[cell.pending] = nullptr;
    } else if (cell.input >= 0) {
      input_cells[cell.input] = nullptr;
    } else if (cell.value != 0) {
      dropped.push_back(cell.value);
    }
    cell.value = 0;
    cell.pending = cell.input = -1;
  }

  int64_t read(Cell& cell) {
    if (cell.pending >= 0) return cell.pending;
    if (cell.value == 0) borrow(cell);
    if (cell.value == 0) return kUninitialized;
    if (cell.input < 0) {
      cell.input = inputs.size();
      inputs.push_back(cell.value);
      input_cells.push_back(&cell);
    }
    return kFirstInput - cell.input;
  }

  void write(Cell& cell, const ArrayType& type) {
    note_write(cell);
    release(cell);
    cell.type = type;
    cell.pending = value_cells.size();
    cell.touched = recorded;
    value_cells.push_back(&cell);
  }

  // Notes memory that the pending ops will keep alive. A cut would not free what came before them.
  void hold(int64_t bytes) { held_bytes = pending > 0 ? held_bytes + bytes : 0; }

  // Whether Python should consider a cut before the op with this token.
  Cue cue(int64_t token, bool starts_forward, bool is_bundle) const {
    if (after_backward && starts_forward) return kNewStep;
    if (held_bytes > most_held_bytes && pending > 0) return kFull;
    if (expected.empty() && pending >= checkpoint) return kCheckpoint;
    if (!expected.empty() && matched >= expected.size()) return kArrived;
    if (!expected.empty() && expected[matched] != token) return kDiverged;
    return is_bundle && bundled_ops > 0 ? kBundle : kNone;
  }

  std::shared_ptr<Mark> mark() {
    if (pending > 0) return open_mark ? open_mark : open_mark = std::make_shared<Mark>();
    auto closed = std::make_shared<Mark>();
    closed->region = last_region;
    return closed;
  }

  // Ends the region. Its live values get consecutive ids from `first`.
  virtual void cut(int64_t first, Cut& cut) {
    last_region = first;
    if (open_mark) std::exchange(open_mark, nullptr)->region = first;
    program.push_back(pending);
    cut.fingerprint.assign(reinterpret_cast<const char*>(program.data()), (program.size() - 1) * 8);
    for (Cell* cell : value_cells) {
      cut.fingerprint.push_back(cell != nullptr);
      if (cell == nullptr) continue;
      cell->pending = -1;
      cell->value = first++;
    }
    cut.consumed.clear();
    cut.dropped.swap(dropped);
    dropped.clear();
    for (size_t index = 0; index < inputs.size(); ++index) {
      cut.fingerprint.push_back(donates && input_cells[index] == nullptr);
      if (input_cells[index] == nullptr) (donates ? cut.consumed : dropped).push_back(inputs[index]);
      else input_cells[index]->input = -1;
    }
    cut.fingerprint.append(reinterpret_cast<const char*>(&program.back()), 8);
    // Swapping keeps both sides' capacity, so a steady loop allocates nothing.
    for (auto [from, to] : {std::pair{&inputs, &cut.inputs}, {&numbers, &cut.numbers}, {&offsets, &cut.offsets},
                            {&lines, &cut.lines}, {&op_lines, &cut.op_lines}}) {
      to->swap(*from);
      from->clear();
    }
    cut.replaced.clear();
    cut.loans.clear();
    cut.collective = std::exchange(collective, nullptr);
    for (auto* words : {&program, &tokens, &expected, &bundle_sources}) words->clear();
    value_cells.clear();
    input_cells.clear();
    pending = held_bytes = bundled_ops = bundled_weight = 0;
    checkpoint = kFirstCheckpoint;
    after_backward = false;
  }
};

}  // namespace deferfuse
