// Plans and operators, as Python describes them.
#pragma once

#include <ATen/core/function_schema.h>
#include <ATen/core/ivalue.h>

#include "tape.h"

namespace deferfuse {

// deferfuse/graph/plan.py. Only a bundle has the last two: the word `item` itself, and a draw's words.
enum Kind { kInteger, kFloat, kReal, kImaginary, kFixed, kDraw };

struct Write { int64_t operand; ArrayType type; };
struct Slot { int64_t argument, item, kind; };
// An argument handed back, or fresh tensors by number, where -1 is an undefined tensor.
struct Return { int64_t argument; bool is_list; Words items; };

// What a plan has besides when it stands for all the ops of a compiled graph. Such a call also
// returns `number`. deferfuse/frontends/dynamo/bundling.py makes them.
struct Bundle {
  int64_t number, value_count;
  int64_t source, ops, weight;  // the graph that it is one size of, and what it counts for in cuts
  Words places;  // of each write and fresh tensor among those values, or -1 for one that has none
  Words shifts;  // added to each offset. The tensor -1 has offset 0
};

struct Plan {
  int64_t id = 0;
  Words reads, offsets;
  std::vector<Write> writes;
  std::vector<Fresh> fresh;
  std::vector<Slot> slots;
  std::vector<Return> returns;
  bool random = false, repeatable = false;
  bool runs_at_once = false;  // there is nothing to record: the call is for the CPU's own kernel
  // deferfuse/record/knowledge/tracking.py says what these are.
  std::shared_ptr<Held> meaning;
  int64_t unchecked_id = 0;
  bool checked = false, has_effect = false, runs_on_host = false, has_range = false;
  double seconds = 0;  // that the device is expected to take
  std::optional<Bundle> bundle;

  static std::shared_ptr<Plan> at_once(bool repeatable) {
    return std::make_shared<Plan>(Plan{.repeatable = repeatable, .runs_at_once = true});
  }
};

// How a block treats an operator, whatever it is called with. deferfuse/record/operators.py says.
enum class Treatment { kPlanned, kCopy, kFactory, kView, kComposite, kAtOnce, kExclusive };

// Bit n of a mask is argument n.
struct Operator {
  py::handle python;
  uint64_t varying;  // numbers that are inputs: only their range is part of the signature
  uint64_t written;
  bool mutates;     // it may write arguments beyond those
  bool bumps;       // its CPU kernel, and not the dispatcher, advances the versions of what it writes
  bool multiplies;  // its plan may depend on the precision of matrix products
  Treatment treatment;

  static bool has(uint64_t mask, size_t argument) { return argument < 64 && mask >> argument & 1; }
};

template <typename Value, typename Function>
void for_each_tensor(Value& value, Function&& function) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) function(value.toTensor());
  } else if (value.isList()) {
    for (const auto& item : value.toListRef()) for_each_tensor(item, function);
  }
}

// The module deferfuse.record.route. Leaked, since it outlives the interpreter.
inline py::handle router;

// Asks Python, once for each operator, how to read its arguments.
inline const Operator& operator_for(const c10::FunctionSchema& schema) {
  // By name, since a custom operator can be removed and its schema's address used again.
  static auto& known = *new std::unordered_map<const c10::FunctionSchema*, std::pair<c10::OperatorName, const Operator*>>;
  static std::mutex lock;
  {
    std::lock_guard guard(lock);
    auto found = known.find(&schema);
    if (found != known.end() && found->second.first == schema.operator_name()) return *found->second.second;
  }
  Operator* op;
  {
    py::gil_scoped_acquire gil;
    py::object python = router.attr("operator_named")(schema.name(), schema.overload_name());
    auto [varying, written, mutates, bumps, multiplies, treatment] =
        python.attr("for_the_shim")().cast<std::tuple<uint64_t, uint64_t, bool, bool, bool, int>>();
    op = new Operator{python.release(), varying, written, mutates, bumps, multiplies, Treatment(treatment)};
  }
  std::lock_guard guard(lock);
  known.insert_or_assign(&schema, std::pair{schema.operator_name(), op});
  return *op;
}

}  // namespace deferfuse
