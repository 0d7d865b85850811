// The tape of one thread's ops on the device. All such tapes share the storages' cells.
#pragma once

#include <c10/core/SafePyObject.h>

#include <deque>

#include "tape.h"

namespace deferfuse {

// A device storage has no memory. Its cell is the context of its pointer.
struct DeviceCell : Cell {
  const void* address = nullptr;
  DeviceCell* next_dead = nullptr;
  DeviceCell *previous = this, *next = this;
};

// A place in a thread's stream of ops, which is what an event is.
struct Mark {
  Tape* tape;
  int64_t place;                    // the count of entries before it
  std::atomic<int64_t> region{-1};  // the first id of the last region before it, once that is cut
  std::atomic<double> reached{-1};  // when the device was seen to pass it, in seconds
  bool timed = false;
};

// Removes and returns what comes after the first `count` items.
template <typename Item>
std::vector<Item> split_off(std::vector<Item>& items, size_t count) {
  auto start = items.begin() + std::min(count, items.size());
  std::vector<Item> rest(start, items.end());
  items.erase(start, items.end());
  return rest;
}

struct DeviceTape final : Tape {
  static inline std::atomic<DeviceCell*> dead{nullptr};
  // Every cell, for the rare tensor that knows its storage only by address, as pickling makes.
  static inline std::mutex& ring_lock = *new std::mutex;
  static inline DeviceCell& ring = *new DeviceCell;
  static inline Words& all_dropped = *new Words;
  static inline int64_t last_region = 0;

  py::object after_strict_op, after_debug_op;  // these launch each op in the two modes
  std::atomic<bool> is_claimed{false};         // by a thread that has not ended
  std::shared_ptr<c10::SafePyObject> address;  // its own, as a setting of that thread
  std::vector<std::shared_ptr<Mark>> open_marks;

  DeviceTape() { dropped = &all_dropped; }

  static DeviceCell* create() {
    auto* cell = new DeviceCell;
    std::lock_guard guard(ring_lock);
    cell->previous = &ring;
    cell->next = std::exchange(ring.next, cell);
    return cell->next->previous = cell;
  }

  static DeviceCell* at(const void* address) {
    std::lock_guard guard(ring_lock);
    for (DeviceCell* cell = ring.next; cell != &ring; cell = cell->next)
      if (cell->address == address) return cell;
    return nullptr;
  }

  // After a failed launch: what was recorded from the region `first` on may not be what the device holds.
  static void forget_origins(int64_t first) {
    std::lock_guard guard(ring_lock);
    for (DeviceCell* cell = ring.next; cell != &ring; cell = cell->next)
      if (cell->source.origin && cell->source.origin->plan && (cell->pending >= 0 || cell->value >= first)) cell->source = {};
  }

  // Of the storages that nothing has written, which have no buffer.
  static int64_t unwritten_bytes() {
    std::lock_guard guard(ring_lock);
    auto bytes = [](const Cell* cell) { return cell->value == 0 && cell->pending < 0 ? cell->bytes : 0; };
    int64_t total = 0;
    for (DeviceCell* cell = ring.next; cell != &ring; cell = cell->next) total += bytes(cell);
    for (DeviceCell* cell = dead.load(std::memory_order_acquire); cell != nullptr; cell = cell->next_dead) total -= bytes(cell);
    return total;
  }

  // Storage deleters run on any thread, perhaps under the lock, so they only queue the cell.
  static void bury(DeviceCell* cell) {
    cell->next_dead = dead.load(std::memory_order_relaxed);
    while (!dead.compare_exchange_weak(cell->next_dead, cell, std::memory_order_release)) {}
  }

  void sweep() override {
    if (dead.load(std::memory_order_relaxed) == nullptr) return;
    std::lock_guard guard(ring_lock);
    for (DeviceCell* cell = dead.exchange(nullptr, std::memory_order_acquire); cell != nullptr;) {
      release(*cell);
      cell->previous->next = cell->next;
      cell->next->previous = cell->previous;
      delete std::exchange(cell, cell->next_dead);
    }
  }

  Cell* cell_for(const at::TensorBase& tensor) override;
  std::pair<at::Tensor, Cell*> allocate(const Fresh& fresh) override;

  std::shared_ptr<Mark> mark() {
    if (!open_marks.empty() && open_marks.back()->place == recorded) return open_marks.back();
    std::shared_ptr<Mark> made(new Mark{this, recorded});
    if (pending > 0) open_marks.push_back(made);
    else made->region = last_region;
    return made;
  }

  void cut(int64_t first, Cut& cut) override {
    last_region = first;
    std::erase_if(open_marks, [&](auto& mark) { return mark->place <= recorded && (mark->region = first, true); });
    Tape::cut(first, cut);
  }

  // Ends the region before its last `kept` entries, which begin the next one. So the region that
  // another thread needs does not depend on how far this one has gone on since.
  void cut_but(int64_t kept, int64_t first, Cut& cut) {
    recorded -= kept, pending -= kept;
    const Lengths end = ends[pending - 1];
    auto later_ends = split_off(ends, pending);
    Words words = split_off(program, end.program), later_numbers = split_off(numbers, end.numbers),
          later_offsets = split_off(offsets, end.offsets), later_lines = split_off(lines, end.lines),
          later_op_lines = split_off(op_lines, pending), later_tokens = split_off(tokens, pending),
          later_replaced = split_off(replaced, end.values);
    auto for_each_operand = [&](auto visit, auto after_entry) {
      size_t position = 0;
      for (const Lengths& later : later_ends) {
        while (++position < later.program - end.program) visit(position);
        after_entry(later);
      }
    };

    // What the kept entries read must outlive the cut, so a cell stands in where no storage is left.
    std::deque<Cell> stand_ins;
    std::vector<Cell*> sources(words.size());
    for_each_operand([&](size_t position) {
      int64_t operand = words[position], input = kFirstInput - operand;
      if (operand >= end.values) words[position] -= end.values;
      if (operand >= end.values || operand == kUninitialized) return;
      Cell*& cell = operand >= 0 ? value_cells[operand] : input_cells[input];
      if (cell == nullptr) {
        cell = &stand_ins.emplace_back();
        if (operand < 0) cell->value = inputs[input];
      }
      sources[position] = cell;
    }, [](const Lengths&) {});
    for (Cell* cell : split_off(input_cells, end.inputs)) cell->use_by(this).input = -1;
    inputs.resize(end.inputs);
    auto later_cells = split_off(value_cells, end.values);

    bool was_after_backward = after_backward;
    this->cut(first, cut);

    for_each_operand([&](size_t position) {
      if (sources[position] != nullptr) words[position] = read(*sources[position]);
    }, [&](const Lengths& later) {
      ends.push_back({later.program - end.program, later.numbers - end.numbers, later.offsets - end.offsets,
                      later.lines - end.lines, later.values - end.values, uint32_t(inputs.size())});
    });
    for (Cell& cell : stand_ins) release(cell);
    for (Cell* cell : later_cells) if (cell != nullptr) cell->pending -= end.values;
    for (int64_t& old : later_replaced) if (old >= 0) old = old >= end.values ? old - end.values : kUninitialized;
    replaced = later_replaced, program = words, numbers = later_numbers, offsets = later_offsets, lines = later_lines;
    op_lines = later_op_lines, tokens = later_tokens, value_cells = later_cells;
    recorded += kept, pending = kept;
    after_backward = was_after_backward;
  }
};

}  // namespace deferfuse
