// The one way onto a tape: repeat a plan that Python made, and ask Python for any other.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/jit/python/pybind_utils.h>

#include "generator.h"
#include "signature.h"

namespace deferfuse {

inline auto& plans = *new std::unordered_map<Signature, std::shared_ptr<const Plan>, HashSignature>;
inline std::atomic<bool> profiling{false};
// The digests of recent calls whose checks the host has seen pass. A steady loop repeats many.
inline std::array<uint64_t, 4096> passed_checks;

inline int64_t word_for(const Slot& slot, std::span<c10::IValue> arguments) {
  const auto& value = slot.item < 0 ? arguments[slot.argument] : arguments[slot.argument].toListRef()[slot.item];
  c10::Scalar number = value.isTensor() ? number_in(value.toTensor()) : value.toScalar();
  switch (slot.kind) {
    case kInteger: return integer_of(number);
    case kFloat: return std::bit_cast<int64_t>(number.toDouble());
    case kReal: return std::bit_cast<int64_t>(number.toComplexDouble().real());
    default: return std::bit_cast<int64_t>(number.toComplexDouble().imag());
  }
}

inline py::bytes to_python(const Signature& words) {
  return {reinterpret_cast<const char*>(words.data()), words.size() * 8};
}

inline py::list to_python(std::span<c10::IValue> arguments) {
  py::list list;
  for (const auto& value : arguments) list.append(torch::jit::toPyObject(value));
  return list;
}

inline void wait_for_checks(Tape& tape) { tape.frontend.attr("cuts").attr("wait_for_checks")(); }

// One call, from its arguments on the stack to its results there.
class Route {
 public:
  Route(Tape& tape, const Operator& op, const c10::FunctionSchema& schema, torch::jit::Stack& stack, bool defers)
      : tape(tape), op(op), schema(schema), stack(stack), defers(defers),
        arguments(stack.end() - schema.arguments().size(), stack.end()) {}
  virtual ~Route() = default;

  enum Outcome { kRecorded, kAnswered, kDeclined };

  // A call that is declined is left on the stack.
  Outcome run() {
    bool observed = profiling.load(std::memory_order_relaxed) && !tape.is_scratch;
    for (Need need; (need = C10_UNLIKELY(observed) ? try_append_in_profile() : try_append(false)) != kNothing;) {
      tape.detours += need != kVerdict && need != kCut;
      if (need == kOwnKernel) return kDeclined;
      py::gil_scoped_acquire gil;
      if (need == kPlan) {
        if (ask_python()) return kAnswered;
      } else if (need == kAccess) {
        gain_access();
      } else if (need == kOtherThread) {
        writer->frontend.attr("cuts").attr("hand_over")(writers_place);
      } else if (need == kVerdict) {
        ask_for_verdict();
      } else if (need == kOpenChecks) {
        wait_for_checks(tape);
      } else if (need == kLine) {
        line = router.attr("locate")().cast<int64_t>();
      } else {
        has_asked = true;
        tape.frontend.attr("cuts").attr("answer")(int(cue), plan->bundle ? plan->bundle->source : -1, in_autograd);
      }
    }
    // A write whose own check is left to the device is launched alone, so that it can be refused now.
    if (C10_UNLIKELY(overwrites && !open_lines.empty())) {
      py::gil_scoped_acquire gil;
      wait_for_checks(tape);
    }
    push_results();
    return kRecorded;
  }

 protected:
  // Under the lock: whether the plan may touch its operands now. If not, `gain_access` follows.
  virtual bool has_access(const Call&) { return true; }
  virtual void gain_access() {}

  Tape& tape;
  const Operator& op;
  const c10::FunctionSchema& schema;
  torch::jit::Stack& stack;
  const bool defers;
  std::span<c10::IValue> arguments;
  std::shared_ptr<const Plan> plan;

 private:
  enum Need { kNothing, kPlan, kOwnKernel, kAccess, kOtherThread, kVerdict, kOpenChecks, kLine, kCut };
  using Written = c10::SmallVector<std::pair<Cell*, const ArrayType*>, 4>;

  C10_NOINLINE Need try_append_in_profile() {
    at::RecordFunction span(at::RecordScope::FUNCTION);
    if (span.isActive() && line >= 0) span.before("deferfuse::record");
    return try_append(true);
  }

  // Changes nothing if something is needed first.
  Need try_append(bool observed) {
    static Call& call = *new Call;
    std::lock_guard guard(recording_lock);
    tape.sweep();
    call.describe(tape, op, arguments);
    bool may_repeat = call.plain && !tape.is_scratch;
    // Another thread may have changed an operand's storage while Python was planning.
    if (plan && call.signature != signature) plan = nullptr, origin = nullptr, id = 0;
    if (!plan) {
      auto found = may_repeat ? plans.find(call.signature) : plans.end();
      if (found != plans.end()) plan = found->second;
    } else if (plan->repeatable && may_repeat) {
      plans.try_emplace(signature, plan);
    }
    Need need = append_unless_needy(call, observed);
    if (need == kNothing) return kNothing;
    signature = call.signature;
    if (need == kPlan) plain = call.plain, call.lay_out(layout);
    return need;
  }

  Need append_unless_needy(const Call& call, bool observed) {
    if (!plan) return kPlan;
    if (plan->runs_at_once) return kOwnKernel;
    if (!has_access(call)) return kAccess;
    for (const Cell* cell : call.operands)
      if (C10_UNLIKELY(cell->pending >= 0 && cell->writer != &tape)) return wait_for(*cell->writer, call);
    if (!tape.is_scratch && (plan->checked || tape.has_open_checks)) {
      auto has_contents = [&](const Write& write) { return tape.contents_of(*call.operands[write.operand]) != kUninitialized; };
      overwrites = std::any_of(plan->writes.begin(), plan->writes.end(), has_contents);
      if (overwrites && tape.has_open_checks) return kOpenChecks;
      if (plan->checked && id == 0 && !has_passed_before(call)) return kVerdict;
    }
    if (observed && line < 0) return kLine;
    bool backward = defers && torch::autograd::get_current_graph_task_id() != -1;
    bool forward = call.differentiable && !backward && c10::GradMode::is_enabled();
    in_autograd = forward || backward;
    int64_t token = call.token(*plan, in_autograd);
    if (defers && !has_asked && (cue = tape.cue(token, forward, plan->bundle.has_value())) != kNone) return kCut;
    append(call, token);
    tape.after_backward |= backward;
    if (observed) tape.op_lines.resize(tape.pending - 1), tape.op_lines.push_back(line);
    return kNothing;
  }

  C10_NOINLINE Need wait_for(Tape& other, const Call& call) {
    int64_t last = -1;
    for (const Cell* cell : call.operands) if (cell->writer == &other) last = std::max(last, cell->pending);
    writer = &other;
    writers_place = other.place_after(last);
    return kOtherThread;
  }

  template <typename Numbers>
  void add_numbers(Numbers& numbers, bool draws) const {
    auto add_draw = [&] {
      for (int64_t word : draws ? draw(arguments) : std::array<int64_t, 4>{}) numbers.push_back(word);
    };
    for (const auto& slot : plan->slots) {
      if (slot.kind == kDraw) add_draw();
      else numbers.push_back(slot.kind == kFixed ? slot.item : word_for(slot, arguments));
    }
    if (plan->random) add_draw();
  }

  void add_offsets(Words& offsets, const Call& call) const {
    for (size_t index = 0; index < plan->offsets.size(); ++index) {
      int64_t tensor = plan->offsets[index], shift = plan->bundle ? plan->bundle->shifts[index] : 0;
      offsets.push_back(shift + (tensor < 0 ? 0 : call.tensors[tensor]->storage_offset()));
    }
  }

  bool host_can_run(const Call& call) const {
    auto is_known = [&](int64_t operand) { return has_data(tape.source_of(*call.operands[operand])); };
    return plan->runs_on_host && std::all_of(plan->reads.begin(), plan->reads.end(), is_known);
  }

  C10_NOINLINE void note_origin(const Call& call) {
    origin = std::make_shared<Origin>();
    origin->plan = plan->meaning;
    origin->digest = plan->id;
    origin->has_data = host_can_run(call);
    add_numbers(origin->numbers, false);
    add_offsets(origin->offsets, call);
    for (const Words* words : {&origin->numbers, &origin->offsets})
      for (int64_t word : *words) origin->digest = mix(origin->digest, word);
    for (int64_t operand : plan->reads) origin->add(tape.source_of(*call.operands[operand]));
    origin->count_calls();
  }

  bool has_passed_before(const Call& call) {
    note_origin(call);
    // Going over a long history shortens it, where it would otherwise soon be forgotten.
    bool is_short = origin->calls <= Origin::kMostCalls / 4;
    if (is_short && passed_checks[origin->digest % passed_checks.size()] == origin->digest) id = plan->unchecked_id;
    return id != 0;
  }

  // Python raises if the host knows that a check fails.
  void ask_for_verdict() {
    Held::collect();
    py::object answer = router.attr("decide_checks")(tape.frontend, origin, overwrites);
    if (!answer.is_none()) return void(std::tie(id, open_lines) = answer.cast<std::pair<int64_t, Words>>());
    id = plan->unchecked_id;
    std::lock_guard guard(recording_lock);
    passed_checks[origin->digest % passed_checks.size()] = origin->digest;
  }

  void append(const Call& call, int64_t token) {
    // What can throw comes first, so that the tape never holds half an op.
    bool is_followed = !tape.is_scratch && (plan->has_range || host_can_run(call));
    if (is_followed && !origin) note_origin(call);
    c10::SmallVector<int64_t, 8> numbers;
    add_numbers(numbers, !tape.is_scratch);
    Written written;
    for (const auto& write : plan->writes) written.emplace_back(call.operands[write.operand], &write.type);
    for (const auto& result : plan->fresh) {
      auto [tensor, cell] = tape.allocate(result);
      fresh.push_back(std::move(tensor));
      written.emplace_back(cell, &result.type);
      tape.made_bytes += result.bytes;
    }

    tape.seconds += plan->seconds;
    tape.tokens.push_back(token);
    tape.program.push_back(id != 0 ? id : plan->id);
    for (int64_t operand : plan->reads) tape.program.push_back(tape.read(*call.operands[operand]));
    for (int64_t word : numbers) tape.numbers.push_back(word);
    add_offsets(tape.offsets, call);
    for (int64_t each : open_lines) tape.lines.push_back(each), tape.has_open_checks = true;
    if (plan->has_effect && tape.collective == nullptr) std::swap(tape.collective, tape.next_collective);
    for (Cell* cell : call.operands) cell->use_by(&tape).touched = tape.recorded;
    if (is_followed && plan->checked) origin->count_calls();
    if (is_followed && origin->calls > Origin::kMostCalls) is_followed = false;

    // A bundle's values are numbered as if its ops had been recorded one by one.
    const auto& bundle = plan->bundle;
    int64_t first = tape.add_values(bundle ? bundle->value_count : written.size());
    for (size_t index = 0; index < written.size(); ++index) {
      auto [cell, type] = written[index];
      int64_t place = bundle ? bundle->places[index] : index;
      cell->type = *type;
      if (place < 0) continue;
      tape.write(*cell, *type, first + place);
      // Of a compiled graph's floats, nearly none is known, and each would keep the call's history.
      if (is_followed && (!bundle || c10::isIntegralType(type->dtype, true))) cell->source = {origin, place};
    }
    if (bundle) {
      tape.bundle_sources.push_back(bundle->source);
      tape.bundled_ops += bundle->ops;
      tape.bundled_weight += bundle->weight;
    }
    tape.end_entry();
  }

  // Python gives a plan, or None to be asked again, or the call's result in a tuple. Returns
  // whether it did the last.
  bool ask_python() {
    py::object answer = router.attr("route")(tape.frontend, op.python, to_python(arguments),
                                             plain ? py::object(to_python(signature)) : py::none(), to_python(layout));
    if (!py::isinstance<py::tuple>(answer)) return plan = answer.cast<std::shared_ptr<Plan>>(), false;
    py::object result = py::tuple(answer)[0];
    const auto& returns = schema.returns();
    c10::SmallVector<c10::IValue, 4> results;
    for (size_t index = 0; index < returns.size(); ++index)
      results.push_back(torch::jit::toIValue(returns.size() == 1 ? result : py::object(result[py::int_(index)]),
                                             returns[index].type()));
    replace_arguments(results);
    return true;
  }

  void bump_versions() {
    if (c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::ADInplaceOrView)) return;
    for (size_t index = 0; index < arguments.size(); ++index)
      if (Operator::has(op.written, index))
        for_each_tensor(arguments[index], [](const at::Tensor& tensor) { tensor.unsafeGetTensorImpl()->bump_version(); });
  }

  void push_results() {
    auto take = [&](int64_t item) { return item < 0 ? at::Tensor() : std::move(fresh[item]); };
    c10::SmallVector<c10::IValue, 4> results;
    for (const auto& result : plan->returns) {
      if (result.argument >= 0) {
        results.push_back(arguments[result.argument]);
      } else if (result.is_list) {
        c10::List<at::Tensor> list;
        list.reserve(result.items.size());
        for (int64_t item : result.items) list.push_back(take(item));
        results.emplace_back(std::move(list));
      } else if (result.items[0] < 0 && schema.returns()[results.size()].type()->kind() == c10::TypeKind::IntType) {
        results.emplace_back(0);
      } else {
        results.emplace_back(take(result.items[0]));
      }
    }
    if (plan->bundle) results.emplace_back(plan->bundle->number);
    replace_arguments(results);
  }

  void replace_arguments(c10::SmallVector<c10::IValue, 4>& results) {
    if (C10_UNLIKELY(op.bumps) && !tape.is_scratch) bump_versions();
    torch::jit::drop(stack, arguments.size());
    for (auto& result : results) stack.push_back(std::move(result));
  }

  Signature signature, layout;
  c10::SmallVector<at::Tensor, 4> fresh;
  int64_t line = -1;
  std::shared_ptr<Origin> origin;
  int64_t id = 0;    // of the plan with only the checks that the host has left open, once that is decided
  Words open_lines;  // the user's line for each of those
  Tape* writer;  // another thread's, on which operands are pending up to this place
  int64_t writers_place;
  Cue cue = kNone;
  bool has_asked = false, plain = false, in_autograd = false, overwrites = false;
};

}  // namespace deferfuse
