// Walks autograd's graph for a key, and repeats on a tape what the engine recorded for that key.
// deferfuse/record/backward.py decides what is repeated.
#pragma once

// Without it these include every operator's header, which would double the build time.
#define AT_PER_OPERATOR_HEADERS
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/functions/tensor.h>
#include <torch/csrc/dynamo/compiled_autograd.h>

#include "kernels.h"

namespace deferfuse {

// Entries of a tape. Their values are numbered from 0, and input n is the pass's tensor n.
struct Replay {
  struct Sum { int64_t tensor, value; ArrayType type; };
  struct Gradient { int64_t leaf, value, offset; Fresh fresh; };

  Words program, tokens, numbers;
  std::vector<std::array<uint32_t, 4>> ends;  // of the program, the numbers, the offsets and the values
  std::vector<std::pair<int64_t, int64_t>> offsets;  // each is a tensor's, or for -1 zero, plus a shift
  std::vector<Sum> sums;                             // gradients that are added to
  std::vector<Gradient> gradients;                   // new ones. Those that share a storage are neighbours
  int64_t made_bytes;
  double seconds;
};

class BackwardPass {
  using Node = torch::autograd::Node;
  using NodePointer = decltype(torch::autograd::Edge::function);
  using Leaf = torch::autograd::AccumulateGrad;

 public:
  // Null if only the engine can run the pass, or say what is wrong with it.
  static std::unique_ptr<BackwardPass> of(Tape& tape, const std::vector<at::Tensor>& roots,
                                          const std::vector<at::Tensor>& gradients) {
    if (current_mode() != kDeferAndFuse) return nullptr;
    std::unique_ptr<BackwardPass> pass(new BackwardPass(tape));
    try {
      if (pass->walk(roots, gradients) && pass->describe_tensors()) return pass;
    } catch (const c10::Error&) {  // a saved tensor has been modified or freed
    } catch (const py::error_already_set& error) {  // a jagged tensor's size is no number
      if (!error.matches(PyExc_AttributeError)) throw;
    }
    return nullptr;
  }

  Tape& tape;
  int64_t key = 1;
  int64_t placement = 1;            // stands for where in their storages the tensors begin
  std::vector<at::Tensor> tensors;  // all that it may read or write
  std::vector<Cell*> cells;         // of each, or null for a number
  std::vector<Leaf*> leaves;
  Words earlier;  // the tensor that is each leaf's gradient so far, or -1

  Words offsets_for(const Replay& replay) const {
    Words offsets;
    for (auto [tensor, shift] : replay.offsets) offsets.push_back(shift + (tensor < 0 ? 0 : tensors[tensor].storage_offset()));
    return offsets;
  }

  // Returns false, having done nothing, if the engine must run after all.
  bool repeat(const Replay& replay, bool keeps_graph) {
    {
      // Another thread may be adding to the same gradients, and may be waiting for the GIL.
      std::vector<std::unique_lock<std::mutex>> locks;
      for (size_t index = 0; index < leaves.size(); ++index) {
        if (!locks.emplace_back(leaves[index]->*Unlocked::mutex(), std::try_to_lock)) return false;
        if (leaves[index]->variable.grad().defined() != (earlier[index] >= 0)) return false;
      }
      std::vector<at::Tensor> made;
      if (!append(replay, made)) return false;
      for (size_t index = 0; index < made.size(); ++index)
        leaves[replay.gradients[index].leaf]->variable.mutable_grad() = std::move(made[index]);
    }
    for (const auto& sum : replay.sums) torch::autograd::impl::bump_version(tensors[sum.tensor]);
    if (!keeps_graph) for (auto& node : nodes) node->release_variables();
    return true;
  }

 private:
  struct Unlocked : Node { static std::mutex Node::* mutex() { return &Unlocked::mutex_; } };

  explicit BackwardPass(Tape& tape) : tape(tape) {}

  void put(uint64_t word) { key = mix(key, word); }

  // Whether it is one of PyTorch's formulas, whose ops follow from what it has saved.
  static bool is_formula(const Node& node) {
    if (typeid(node) == typeid(torch::autograd::CopySlices)) {
      const auto& inner = static_cast<const torch::autograd::CopySlices&>(node).fn;
      return inner && is_formula(*inner);
    }
    constexpr std::string_view kGenerated = "N5torch8autograd9generated";
    return std::strncmp(typeid(node).name(), kGenerated.data(), kGenerated.size()) == 0 || typeid(node) == typeid(Leaf) ||
           typeid(node) == typeid(torch::autograd::CopyBackwards);
  }

  static bool has_hooks(Node& node) {
    return !node.tensor_pre_hooks().empty() || !node.pre_hooks().empty() || !node.post_hooks().empty() ||
           !node.retains_grad_hooks().empty() || node.tensor_post_acc_grad_hooks() != nullptr;
  }

  bool put_gradient_types(const Node& node) {
    for (size_t index = 0; index < node.num_inputs(); ++index) {
      const auto& input = node.input_metadata(index);
      put(input.was_default_constructed());
      if (input.was_default_constructed()) continue;
      bool is_plain = input.layout() == at::kStrided && !input.is_tensor_subclass() && !input.is_nested_tensor();
      if (!is_plain || input.device().type() != tape.device || input.stream().id() != current_stream) return false;
      auto shape = input.shape_as_dim_vector();
      put(shape.size() << 32 | int(input.dtype().toScalarType()) << 16 | int(input.grad_dtype().value_or(c10::ScalarType::Undefined)));
      for (const auto& size : shape) put(size.expect_int());
    }
    return true;
  }

  bool walk(const std::vector<at::Tensor>& roots, const std::vector<at::Tensor>& gradients) {
    using namespace torch::dynamo::autograd;
    constexpr size_t kMostEdges = 1024;  // a node's key has 16 bits for its length
    AutogradCompilerCall saved(SizeInput::STATIC);
    ska::flat_hash_map<Node*, int64_t> numbers(2048);
    auto follow = [&](const NodePointer& node, int64_t input) {
      if (!node) return put(-1);
      auto [found, is_new] = numbers.emplace(node.get(), nodes.size());
      if (is_new) nodes.push_back(node);
      put(found->second << 24 | input);
    };
    for (size_t index = 0; index < roots.size(); ++index) {
      if (!roots[index].grad_fn()) return false;
      follow(roots[index].grad_fn(), roots[index].output_nr());
      put(saved.tensor_args.add(gradients.at(index)).id);
    }
    NodeCall call(0, nullptr);
    for (size_t index = 0; index < nodes.size(); ++index) {
      Node& node = *(call.node = nodes[index]);
      if (!is_formula(node) || has_hooks(node) || node.num_outputs() > kMostEdges || !put_gradient_types(node)) return false;
      put(reinterpret_cast<uintptr_t>(typeid(node).name()));
      if (typeid(node) == typeid(Leaf)) {
        leaves.push_back(static_cast<Leaf*>(&node));
        earlier.push_back(int64_t(saved.tensor_args.add(leaves.back()->variable.grad()).id) - 1);
      } else {
        put(nodes[0]->sequence_nr() - node.sequence_nr());  // the engine's order, and so that of its sums
      }
      CompiledNodeArgs arguments(saved, call);
      node.compiled_args(arguments);
      auto own = arguments.key();
      put(std::hash<std::string_view>()({reinterpret_cast<const char*>(own.key), own.key_size}));
      put(saved.all_size_inputs.size());
      for (const auto& edge : node.next_edges()) follow(edge.function, edge.input_nr);
    }
    for (const auto& size : saved.all_size_inputs) put(size.value);
    tensors = std::move(saved.tensor_args.inputs);
    return saved.hooks.empty() && saved.lifted_ivalue_args.args.empty();
  }

  // All that the signatures of its calls depend on.
  bool describe_tensors() {
    auto keys = c10::impl::tls_local_dispatch_key_set();
    put(keys.included_.raw_repr()), put(keys.excluded_.raw_repr());
    put(int(at::autocast::get_autocast_dtype(tape.device))), put(precision_settings());
    put(at::globalContext().deterministicAlgorithms() << 1 | at::globalContext().deterministicFillUninitializedMemory());
    static Call& call = *new Call;
    Words first_offsets;
    std::lock_guard guard(recording_lock);
    call.begin(tape);
    for (const auto& tensor : tensors) {
      const auto* impl = tensor.unsafeGetTensorImpl();
      if (impl->key_set().has_any(c10::python_ks) || impl->_is_zerotensor() || !impl->has_storage()) return false;
      if (!impl->is_wrapped_number() && !tape.is_own(tensor)) return false;
      size_t count = call.tensors.size();
      call.describe(tensor, false);
      if (!call.plain) return false;
      Cell* cell = cells.emplace_back(call.tensors.size() > count ? call.operands[call.roles.back()] : nullptr);
      if (cell == nullptr) {
        call.put_number(number_in(tensor), false);
        continue;
      }
      // A storage's offsets may move together, as those of a batch that is a slice of the data do.
      placement = mix(placement, impl->storage_offset());
      if (cell->operand == int64_t(first_offsets.size())) first_offsets.push_back(impl->storage_offset());
      call.put((impl->storage_offset() - first_offsets[cell->operand]) * 2 + (tape.contents_of(*cell) == kUninitialized));
    }
    for (int64_t word : call.signature) put(word);
    // A block takes a known 0-dim gradient for a number, which cannot be added to.
    return std::all_of(earlier.begin(), earlier.end(), [&](int64_t tensor) { return tensor < 0 || cells[tensor]; });
  }

  bool append(const Replay& replay, std::vector<at::Tensor>& made) {
    std::lock_guard guard(recording_lock);
    tape.sweep();
    if (tape.has_open_checks || !tape.expected.empty() || tape.checkpoint == 0) return false;
    for (size_t index = 0; index < cells.size(); ++index)
      if (Cell* cell = cells[index]; cell && (tape.cell_for(tensors[index]) != cell || (cell->pending >= 0 && cell->writer != &tape)))
        return false;
    // What can throw comes first, so that the tape never holds half a pass.
    std::vector<std::pair<Cell*, const Replay::Gradient*>> fresh;
    for (const auto& gradient : replay.gradients) {
      if (!fresh.empty() && fresh.back().second->value == gradient.value) {
        made.push_back(gradient.fresh.on(made.back().storage(), made.back().key_set()));
      } else {
        auto [tensor, cell] = tape.allocate(gradient.fresh);
        made.push_back(std::move(tensor));
        fresh.emplace_back(cell, &gradient);
      }
      made.back().unsafeGetTensorImpl()->set_storage_offset(gradient.offset);
    }

    const Words offsets = offsets_for(replay);
    const int64_t first = tape.value_cells.size();
    std::array<uint32_t, 4> start{};
    for (const auto& end : replay.ends) {
      tape.program.push_back(replay.program[start[0]]);
      for (size_t position = start[0] + 1; position < end[0]; ++position) {
        int64_t operand = replay.program[position];
        if (operand != kUninitialized) operand = operand >= 0 ? first + operand : tape.read(*cells[kFirstInput - operand]);
        tape.program.push_back(operand);
      }
      tape.numbers.insert(tape.numbers.end(), replay.numbers.begin() + start[1], replay.numbers.begin() + end[1]);
      tape.offsets.insert(tape.offsets.end(), offsets.begin() + start[2], offsets.begin() + end[2]);
      tape.add_values(end[3] - start[3]);
      tape.end_entry();
      start = end;
    }
    tape.tokens.insert(tape.tokens.end(), replay.tokens.begin(), replay.tokens.end());
    for (const auto& [tensor, value, type] : replay.sums)  // several may share a storage
      if (cells[tensor]->pending != first + value) tape.write(*cells[tensor], type, first + value);
    for (auto [cell, gradient] : fresh) tape.write(*cell, gradient->fresh.type, first + gradient->value);
    tape.made_bytes += replay.made_bytes;
    tape.seconds += replay.seconds;
    tape.after_backward = true;
    return true;
  }

  std::vector<NodePointer> nodes;
};

}  // namespace deferfuse
