// How an integer value was made, kept so that the host can work it out when a check or a read needs it.
// Nothing is computed here: deferfuse/record/knowledge/ does that.
#pragma once

#include <c10/core/Storage.h>
#include <c10/util/SmallVector.h>
#include <torch/csrc/utils/pybind.h>

#include <algorithm>
#include <bit>
#include <memory>
#include <mutex>
#include <vector>

namespace deferfuse {

using Words = std::vector<int64_t>;

constexpr uint64_t kSpread = 0x9E3779B97F4A7C15ull;

inline uint64_t mix(uint64_t hash, uint64_t word) {
  return std::rotl((hash ^ word) * kSpread, 29);
}

// A Python object whose last owner may not have the GIL. It is freed by the next `collect`.
class Held {
 public:
  explicit Held(py::object object) : object(object.release().ptr()) {}
  Held(const Held&) = delete;
  ~Held() {
    std::lock_guard guard(lock);
    garbage.push_back(object);
  }

  static py::object get(const std::shared_ptr<Held>& held) {
    return held ? py::reinterpret_borrow<py::object>(held->object) : py::none();
  }

  static void collect() {
    std::unique_lock guard(lock);
    auto objects = std::exchange(garbage, {});
    guard.unlock();
    for (PyObject* object : objects) Py_DECREF(object);
  }

 private:
  static inline std::mutex& lock = *new std::mutex;
  static inline auto& garbage = *new std::vector<PyObject*>;
  PyObject* object;
};

struct Origin;

// One of an origin's results. Without an origin nothing is known, unless nothing was ever written.
struct Source {
  static constexpr int64_t kUnwritten = -1;
  std::shared_ptr<Origin> origin;
  int64_t result = 0;
};

// A call, an upload or a block's memory. It changes only under the recording lock.
struct Origin {
  // A history of more calls than this, of which none was ever needed, is forgotten.
  static constexpr int64_t kMostCalls = 512;
  static inline uint64_t leaf_count = 0;

  std::shared_ptr<Held> plan, facts;  // once there are facts, the operands are let go
  Words numbers, offsets;
  c10::SmallVector<Source, 3> operands;
  c10::StorageImpl* memory = nullptr;  // while a block's storage holds the value
  uint64_t digest = 0;                 // equal for equal calls on equal operands
  int64_t calls = 1;
  bool has_data = true;  // the host can compute its results, and not only their ranges

  static std::shared_ptr<Origin> leaf(uint64_t digest = 0) {
    auto origin = std::make_shared<Origin>();
    origin->digest = digest != 0 ? digest : mix(kSpread, ++leaf_count);
    return origin;
  }

  void add(const Source& operand) {
    operands.push_back(operand);
    digest = mix(mix(digest, operand.origin ? operand.origin->digest : 0), operand.result);
  }

  // A compiled graph may take many results of its last call, such as each layer's length.
  void count_calls() {
    c10::SmallVector<const Origin*, 4> counted;
    calls = 1;
    for (const Source& operand : operands)
      if (operand.origin && std::find(counted.begin(), counted.end(), operand.origin.get()) == counted.end())
        calls += counted.emplace_back(operand.origin.get())->calls;
  }
};

inline bool has_data(const Source& source) {
  return source.origin ? source.origin->has_data : source.result == Source::kUnwritten;
}

}  // namespace deferfuse
