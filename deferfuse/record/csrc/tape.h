// The pending region, and the cell through which each storage points at its value.
//
// Nothing here touches Python, so the tape's lock is never held while waiting for the GIL.
#pragma once

#include <c10/core/ScalarType.h>
#include <c10/util/SmallVector.h>

#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

namespace deferfuse {

using Words = std::vector<int64_t>;
using Sizes = c10::SmallVector<int64_t, 5>;

// These mirror deferfuse/graph/region.py and deferfuse/graph/tokens.py.
constexpr int64_t kUninitialized = -1;
constexpr int64_t kFirstInput = -2;
constexpr int64_t kFirstCheckpoint = 128;
constexpr int64_t kReach = 64;
enum Cue { kNone, kCheckpoint, kArrived, kDiverged, kNewStep };

// The shape and dtype of the array that holds a storage's bytes.
struct ArrayType {
  Sizes shape;
  c10::ScalarType dtype = c10::ScalarType::Byte;
};

struct Cell {
  ArrayType type;
  int64_t bytes = 0;
  const void* address = nullptr;
  int64_t value = 0;     // its id in the runtime's table, or 0
  int64_t pending = -1;  // its number among the region's values
  int64_t input = -1;    // its number among the region's inputs
  int64_t touched = -kReach;
  uint64_t call = 0;     // the last call that met it, and as which operand
  int64_t operand = 0;
  Cell* next_dead = nullptr;
  Cell *previous = this, *next = this;
};

// Every cell, for the rare tensor that knows its storage only by address, as pickling makes.
struct Cells {
  std::mutex lock;
  Cell ring;

  Cell* create() {
    auto* cell = new Cell;
    std::lock_guard guard(lock);
    cell->previous = &ring;
    cell->next = std::exchange(ring.next, cell);
    return cell->next->previous = cell;
  }

  void destroy(Cell* cell) {
    std::lock_guard guard(lock);
    cell->previous->next = cell->next;
    cell->next->previous = cell->previous;
    delete cell;
  }

  Cell* at(const void* address) {
    std::lock_guard guard(lock);
    for (Cell* cell = ring.next; cell != &ring; cell = cell->next)
      if (cell->address == address) return cell;
    return nullptr;
  }
};
inline Cells& cells = *new Cells;

// What a cut hands to Python.
struct Cut {
  std::string fingerprint;
  Words inputs, dropped, consumed, numbers, offsets, lines;
};

// A place in the stream of ops, which is what an event is.
struct Mark {
  std::atomic<int64_t> region{-1};  // the first id of the last region before it, once that is cut
  std::atomic<double> reached{-1};  // when the device was seen to pass it, in seconds
  bool timed = false;
};

struct Tape {
  std::mutex lock;
  std::atomic<Cell*> dead{nullptr};

  Words program, numbers, offsets, lines, tokens, inputs, dropped;
  std::vector<Cell*> value_cells, input_cells;  // null once the storage has moved on
  int64_t pending = 0, recorded = 0;

  Words expected;
  size_t matched = 0;
  int64_t checkpoint = kFirstCheckpoint;
  bool after_backward = false;

  std::shared_ptr<Mark> open_mark;  // shared by the events inside the pending region
  int64_t last_region = 0;

  // Storage deleters run on any thread, perhaps under the lock, so they only queue the cell.
  void bury(Cell* cell) {
    cell->next_dead = dead.load(std::memory_order_relaxed);
    while (!dead.compare_exchange_weak(cell->next_dead, cell, std::memory_order_release)) {}
  }

  void sweep() {
    if (dead.load(std::memory_order_relaxed) == nullptr) return;
    for (Cell* cell = dead.exchange(nullptr, std::memory_order_acquire); cell != nullptr;) {
      release(*cell);
      cells.destroy(std::exchange(cell, cell->next_dead));
    }
  }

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
    if (cell.value == 0) return kUninitialized;
    if (cell.input < 0) {
      cell.input = inputs.size();
      inputs.push_back(cell.value);
      input_cells.push_back(&cell);
    }
    return kFirstInput - cell.input;
  }

  void write(Cell& cell, const ArrayType& type) {
    release(cell);
    cell.type = type;
    cell.pending = value_cells.size();
    cell.touched = recorded;
    value_cells.push_back(&cell);
  }

  // Whether Python should consider a cut before the op with this token.
  Cue cue(int64_t token, bool starts_forward) const {
    if (after_backward && starts_forward) return kNewStep;
    if (expected.empty()) return pending >= checkpoint ? kCheckpoint : kNone;
    if (matched >= expected.size()) return kArrived;
    return expected[matched] == token ? kNone : kDiverged;
  }

  std::shared_ptr<Mark> mark() {
    if (pending > 0) return open_mark ? open_mark : open_mark = std::make_shared<Mark>();
    auto closed = std::make_shared<Mark>();
    closed->region = last_region;
    return closed;
  }

  // Ends the region. Its live values get consecutive ids from `first`.
  void cut(int64_t first, Cut& cut) {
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
    for (size_t index = 0; index < inputs.size(); ++index) {
      cut.fingerprint.push_back(input_cells[index] == nullptr);
      if (input_cells[index] == nullptr) cut.consumed.push_back(inputs[index]);
      else input_cells[index]->input = -1;
    }
    cut.fingerprint.append(reinterpret_cast<const char*>(&program.back()), 8);
    // Swapping keeps both sides' capacity, so a steady loop allocates nothing.
    for (auto [from, to] : {std::pair{&inputs, &cut.inputs}, {&dropped, &cut.dropped},
                            {&numbers, &cut.numbers}, {&offsets, &cut.offsets}, {&lines, &cut.lines}}) {
      to->swap(*from);
      from->clear();
    }
    for (auto* words : {&program, &tokens, &expected}) words->clear();
    value_cells.clear();
    input_cells.clear();
    pending = 0;
    checkpoint = kFirstCheckpoint;
    after_backward = false;
  }
};

// Never destroyed: storages may die after static destructors have run.
inline Tape& tape = *new Tape;

}  // namespace deferfuse
