// The shim's Python module: registration, and access to the tapes.
#include <pthread.h>
#include <pybind11/numpy.h>
#include <structmember.h>
#include <torch/csrc/PyInterpreter.h>

#include "backward.h"
#include "block.h"
#include "cpu/denormals.h"
#include "cpu/kernels.h"
#include "cpu/large_blocks.h"
#include "downloads.h"
#include "entry_points.h"
#include "kernels.h"
#include "redirect.h"
#include "scratch_tape.h"
#include "streams.h"

namespace deferfuse {
namespace {

using Key = c10::DispatchKey;
using Names = std::vector<std::string>;

// Libraries are leaked: destroying one would remove its kernels.
torch::Library& library(const char* space, Key key) {
  return *new torch::Library(torch::Library::IMPL, space, key, __FILE__, __LINE__);
}

void refuse_layout(const c10::OperatorHandle& handle, torch::jit::Stack* stack) {
  // The device's start brings the kernels that there are.
  if (!active) return ensure_active(), handle.callBoxed(stack);
  TORCH_CHECK_NOT_IMPLEMENTED(false, handle.schema().name(), " is not supported on the tpu device for a tensor of this "
                              "layout. Make it dense first, or give a nested one the layout torch.jagged.");
}

void install_device(py::object module, const Names& metadata_ops) {
  callbacks = module.release();
  c10::SetAllocator(kType, &allocator);
  at::setHostAllocator(kType, &pinned_allocator);
  new c10::impl::DeviceGuardImplRegistrar(kType, new Guard);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  pthread_atfork([] { PinnedAllocator::lock.lock(); }, [] { PinnedAllocator::lock.unlock(); },
                 [] { PinnedAllocator::lock.unlock(), active = false; });

  auto& aten = library("aten", Key::PrivateUse1);
  aten.impl("empty.memory_format", TORCH_FN(empty));
  aten.impl("empty_strided", TORCH_FN(empty_strided));
  aten.impl("as_strided", TORCH_FN(at::native::as_strided_tensorimpl));
  aten.impl("view", TORCH_FN(at::native::view));
  aten.impl("_reshape_alias", TORCH_FN(at::native::_reshape_alias));
  for (const auto& name : metadata_ops)
    aten.impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<&metadata_kernel<Key::CPU>>());
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(&choose_attention);

  // Autograd asks for a nested tensor's sizes where it cannot pass an exception on.
  auto& nested = library("aten", Key::NestedTensorPrivateUse1);
  for (const char* name : {"_nested_tensor_size", "_nested_tensor_strides", "_nested_tensor_storage_offsets"})
    nested.impl(name, torch::CppFunction::makeFromBoxedFunction<&metadata_kernel<Key::NestedTensorCPU>>());

  library("_", Key::PrivateUse1).fallback(torch::CppFunction::makeFromBoxedFunction<&fallback_kernel>());
  library("_", Key::AutocastPrivateUse1).fallback(torch::CppFunction::makeFallthrough());
  for (Key key : {Key::SparsePrivateUse1, Key::SparseCsrPrivateUse1, Key::QuantizedPrivateUse1,
                  Key::NestedTensorPrivateUse1})
    library("_", key).fallback(torch::CppFunction::makeFromBoxedFunction<&refuse_layout>());
}

// For `deferfuse run`. Every function that takes a device's name gives it to this one constructor.
void parse_device(c10::Device* device, const std::string& name) {
  bool is_cuda = name == "cuda" || name.starts_with("cuda:");
  new (device) c10::Device(is_cuda ? c10::get_privateuse1_backend() + name.substr(4) : name);
}

bool parse_cuda_as_device(const std::string& library, const std::string& constructor) {
  return redirect(library, {{constructor, reinterpret_cast<void*>(parse_device)}}) > 0;
}

void activate_device(const Names& whole_ops, const std::vector<Names>& autocast_ops) {
  // Composite kernels outrank a backend fallback, so an operator is taken whole only by name.
  auto& aten = library("aten", Key::PrivateUse1);
  for (const auto& name : whole_ops)
    aten.impl(name.c_str(), torch::CppFunction::makeFromBoxedFunctor(std::make_unique<NamedKernel>()));
  auto& autocast = library("aten", Key::AutocastPrivateUse1);
  for (size_t policy = 0; policy < autocast_ops.size(); ++policy)
    for (const auto& name : autocast_ops[policy])
      autocast.impl(name.c_str(), torch::CppFunction::makeFromBoxedFunctor(std::make_unique<AutocastKernel>(policy)));
  active = true;
}

// Returns false if something else has taken the key.
bool activate_blocks(const Names& readers, py::handle slice) {
  if (c10::Dispatcher::singleton().hasBackendFallbackForDispatchKey(kBlockKey)) return false;
  for (const auto& name : readers) Observer::readers.insert(*new std::string(name));
  guards::slice_deleter = THPStorage_Unpack(slice.ptr()).data_ptr().get_deleter();
  library("_", kBlockKey).fallback(torch::CppFunction::makeFromBoxedFunction<&block_kernel>());
  return true;
}

void after_fork_in_child() {
  recording_lock.unlock();
  // The child of a process that has had no block may start a runtime of its own.
  guards::is_forked = !HostTape::all.empty();
  if (open_tape != nullptr) Scope::stop_recording();
}

using TypeTuple = std::pair<Words, c10::ScalarType>;
ArrayType array_type(const TypeTuple& type) { return {Sizes(type.first), type.second}; }

std::shared_ptr<Plan> make_plan(
    int64_t id, Words reads, Words offsets, const std::vector<std::pair<int64_t, TypeTuple>>& writes,
    const std::vector<std::tuple<TypeTuple, Words, Words, size_t>>& fresh,
    const std::vector<std::array<int64_t, 3>>& slots, const std::vector<std::tuple<int64_t, bool, Words>>& returns,
    bool random, bool repeatable) {
  auto plan = std::make_shared<Plan>(Plan{id, reads, offsets, {}, {}, {}, {}, random, repeatable});
  for (const auto& [operand, type] : writes) plan->writes.push_back({operand, array_type(type)});
  for (const auto& [type, sizes, strides, bytes] : fresh)
    plan->fresh.push_back(
        {array_type(type), Sizes(sizes), Sizes(strides), c10::scalarTypeToTypeMeta(type.second), bytes});
  for (const auto& [argument, item, kind] : slots) plan->slots.push_back({argument, item, kind});
  for (const auto& [argument, is_list, items] : returns) plan->returns.push_back({argument, is_list, items});
  return plan;
}

PyObject* bytes_of(const Words& words) {
  return PyBytes_FromStringAndSize(reinterpret_cast<const char*>(words.data()), words.size() * 8);
}

PyObject* tuple_of(const Words& words) {
  PyObject* tuple = PyTuple_New(words.size());
  for (size_t index = 0; index < words.size(); ++index)
    PyTuple_SET_ITEM(tuple, index, PyLong_FromLongLong(words[index]));
  return tuple;
}

py::tuple to_python(const ArrayType& type) {
  return py::make_tuple(py::reinterpret_steal<py::object>(tuple_of(Words(type.shape.begin(), type.shape.end()))), type.dtype);
}

py::tuple to_python(const Source& source) { return py::make_tuple(source.origin, source.result); }

PyObject* tuple_of(const std::vector<Loan>& loans) {
  py::tuple tuple(loans.size());
  for (size_t index = 0; const auto& [id, address, type] : loans)
    tuple[index++] = py::make_tuple(id, reinterpret_cast<uintptr_t>(address), to_python(type));
  return tuple.release().ptr();
}

// Where an instance of a dataclass keeps each field. Python reads a slot five times as fast as a named tuple.
std::vector<Py_ssize_t> slots_of(py::handle type) {
  std::vector<Py_ssize_t> offsets;
  for (py::handle name : type.attr("__slots__"))
    offsets.push_back(reinterpret_cast<PyMemberDescrObject*>(py::object(type.attr(name)).ptr())->d_member->offset);
  return offsets;
}

// cut(region_type, queue, first): queues the region here, where Ctrl-C cannot come in between.
// A device tape takes a fourth argument, the place at which the region is to end.
// It runs for every op in Strict mode, so it does without pybind11's argument handling.
PyObject* cut(PyObject* capsule, PyObject* const* arguments, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  auto& tape = *static_cast<Tape*>(PyCapsule_GetPointer(capsule, nullptr));
  thread_local Cut cut;
  {
    std::lock_guard guard(recording_lock);
    tape.sweep();
    int64_t kept = count < 4 ? 0 : tape.recorded - PyLong_AsLongLong(arguments[3]);
    if (tape.pending <= kept) Py_RETURN_FALSE;
    // The tape does not know which of its entries are collectives, so such a region stays whole.
    if (kept <= 0 || tape.collective != nullptr) tape.cut(PyLong_AsLongLong(arguments[2]), cut);
    else static_cast<DeviceTape&>(tape).cut_but(kept, PyLong_AsLongLong(arguments[2]), cut);
  }
  // Bytes and ints cannot start a garbage collection, whose finalizers might cut again. Tuples can.
  int collecting = PyGC_Disable();
  PyObject* fields[] = {PyBytes_FromStringAndSize(cut.fingerprint.data(), cut.fingerprint.size()),
                        tuple_of(cut.inputs), Py_NewRef(arguments[2]), tuple_of(cut.dropped), tuple_of(cut.consumed),
                        bytes_of(cut.numbers), bytes_of(cut.offsets), tuple_of(cut.lines), tuple_of(cut.op_lines),
                        tuple_of(cut.loans), bytes_of(cut.replaced), tuple_of(cut.overwritten),
                        PyLong_FromLongLong(cut.made_bytes), PyLong_FromLongLong(cut.updated_bytes), cut.collective ? cut.collective : Py_NewRef(Py_None)};
  auto* type = reinterpret_cast<PyTypeObject*>(arguments[0]);
  static const std::vector<Py_ssize_t> slots = slots_of(arguments[0]);
  PyObject* region = type->tp_alloc(type, 0);
  for (size_t index = 0; index < std::size(fields); ++index)
    *reinterpret_cast<PyObject**>(reinterpret_cast<char*>(region) + slots.at(index)) = fields[index];
  int failed = PyList_Append(arguments[1], region);
  Py_DECREF(region);
  if (collecting) PyGC_Enable();
  return failed ? nullptr : Py_NewRef(Py_True);
  END_HANDLE_TH_ERRORS
}

// Runs `function` on the swept tape under the lock. It must not touch Python.
template <typename Function>
auto locked(Tape& tape, Function function) {
  std::lock_guard guard(recording_lock);
  tape.sweep();
  return function();
}

// deferfuse/record/knowledge/origins.py says what these do.
void bind_origin(py::module_& module) {
  py::class_<Origin, std::shared_ptr<Origin>>(module, "Origin")
      .def_readonly("digest", &Origin::digest)
      .def_readonly("has_data", &Origin::has_data)
      // These change only under the GIL.
      .def_property_readonly("results", [](const Origin& origin) { return Held::get(origin.facts); })
      .def("describe", [](const Origin& origin) {
        py::list operands;
        for (const Source& operand : decltype(origin.operands)(origin.operands)) operands.append(to_python(operand));
        return py::make_tuple(Held::get(origin.plan), origin.numbers, origin.offsets, operands);
      })
      .def("memory", [](const Origin& origin) -> py::object {
        auto storage = locked(first_tape, [&] { return c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(origin.memory); });
        if (!storage) return py::none();
        auto address = reinterpret_cast<uintptr_t>(guards::pointer_of(*storage).get());
        py::capsule owner(new c10::Storage(storage), [](void* kept) { delete static_cast<c10::Storage*>(kept); });
        return py::make_tuple(owner, address);
      })
      .def("conclude", [](Origin& origin, py::object facts, bool has_data) {
        auto held = std::make_shared<Held>(facts);
        locked(first_tape, [&] { origin.facts = held, origin.has_data = has_data, origin.calls = 1, origin.operands.clear(); });
      });
}

// deferfuse/record/tape.py says what these do.
void bind_tape(py::module_& module) {
  static PyMethodDef cut_method = {"cut", reinterpret_cast<PyCFunction>(cut), METH_FASTCALL, nullptr};
  py::class_<Tape>(module, "Tape")
      .def_readwrite("frontend", &Tape::frontend)
      .def_readwrite("most_held_bytes", &Tape::most_held_bytes)
      .def_readwrite("has_open_checks", &Tape::has_open_checks)
      .def_readwrite("has_leftovers", &Tape::has_leftovers)
      .def_readonly("made_bytes", &Tape::made_bytes)
      .def_readwrite("upload_count", &Tape::upload_count)
      .def_property_readonly("input_count", [](Tape& tape) { return tape.inputs.size(); })
      .def_readonly("seconds", &Tape::seconds)
      .def_readwrite("cues_next_op", &Tape::cues_next_op)
      .def_readonly("detours", &Tape::detours)
      .def_readonly("numbers", &Tape::numbers)
      .def_readonly("cells_met", &Tape::cells_met)
      .def_property_readonly("lengths", [](Tape& tape) {
        return std::tuple{tape.program.size(), tape.numbers.size(), tape.offsets.size(), tape.value_cells.size()};
      })
      .def_property_readonly("has_pending_checks", [](Tape& tape) { return locked(tape, [&] { return !tape.lines.empty(); }); })
      .def_property_readonly("cut", [](Tape& tape) {
        return py::reinterpret_steal<py::object>(PyCFunction_New(&cut_method, py::capsule(&tape).ptr()));
      })
      .def("counts", [](Tape& tape) { return locked(tape, [&] { return std::pair{tape.recorded, tape.pending}; }); })
      .def("keeps_at_most", [](Tape& tape, int64_t bytes) { return locked(tape, [&] { return tape.keeps_at_most(bytes); }); })
      .def("collect", [](Tape& tape) {
        Words dropped = locked(tape, [&] { return std::exchange(*tape.dropped, {}); });
        Held::collect();
        return dropped;
      })
      .def("hold", [](Tape& tape, int64_t bytes) { locked(tape, [&] { tape.hold(bytes); }); })
      .def("attach", [](Tape& tape, py::object collective) {
        Py_XDECREF(locked(tape, [&] { return std::exchange(tape.next_collective, collective.release().ptr()); }));
      })
      .def("tokens", [](Tape& tape) {
        return py::reinterpret_steal<py::object>(bytes_of(locked(tape, [&] { return tape.tokens; })));
      })
      .def("bundles", [](Tape& tape) {
        return locked(tape, [&] { return std::tuple{tape.bundle_sources, tape.bundled_ops, tape.bundled_weight}; });
      })
      .def("follow", [](Tape& tape, const std::string& tokens, int64_t checkpoint) {
        locked(tape, [&] {
          tape.expected.resize(tokens.size() / 8);
          std::memcpy(tape.expected.data(), tokens.data(), tokens.size());
          tape.matched = 0;
          tape.checkpoint = checkpoint;
        });
      })
      .def("peek", [](Tape& tape, const std::vector<at::Tensor>& tensors) {
        return locked(tape, [&] {
          Words values;
          for (const auto& tensor : tensors)
            if (const Cell* cell = tape.cell_for(tensor)) values.push_back(cell->writer == &tape ? cell->pending : -1);
          if (tensors.empty())
            for (Cell* cell : tape.value_cells) if (cell && tape.is_live(*cell)) values.push_back(cell->pending);
          return std::tuple{tape.program, tape.pending, tape.offsets, values};
        });
      })
      .def("inspect", [](Tape& tape, const at::Tensor& tensor) {
        Cell cell = locked(tape, [&] {
          const Cell* cell = tape.cell_for(tensor);
          TORCH_CHECK(cell != nullptr, tape.is_scratch ? "it uses a tensor that is no argument of the graph" : kPartOfStorage);
          return *cell;
        });
        return py::make_tuple(to_python(cell.type), cell.value, cell.pending);
      });
}

// deferfuse/record/backward.py uses these.
void bind_backward(py::module_& module) {
  using Sum = std::tuple<int64_t, int64_t, TypeTuple>;
  using Gradient = std::tuple<int64_t, int64_t, int64_t, std::tuple<TypeTuple, Words, Words, size_t, c10::ScalarType>>;
  py::class_<Replay>(module, "Replay")
      .def(py::init([](Words program, Words tokens, Words numbers, decltype(Replay::ends) ends, decltype(Replay::offsets) offsets,
                       const std::vector<Sum>& sums, const std::vector<Gradient>& gradients, int64_t made_bytes,
                       double seconds) {
        Replay replay{program, tokens, numbers, ends, offsets, {}, {}, made_bytes, seconds};
        for (const auto& [tensor, value, type] : sums) replay.sums.push_back({tensor, value, array_type(type)});
        for (const auto& [leaf, value, offset, fresh] : gradients) {
          const auto& [type, sizes, strides, bytes, dtype] = fresh;
          replay.gradients.push_back(
              {leaf, value, offset, {array_type(type), Sizes(sizes), Sizes(strides), c10::scalarTypeToTypeMeta(dtype), bytes}});
        }
        return replay;
      }));
  py::class_<BackwardPass>(module, "BackwardPass")
      .def_static("of", &BackwardPass::of)
      .def_readonly("key", &BackwardPass::key)
      .def_readonly("placement", &BackwardPass::placement)
      .def("starts", [](BackwardPass& pass) {
        Words starts;
        for (const auto& tensor : pass.tensors) starts.push_back(tensor.storage_offset());
        return starts;
      })
      .def_property_readonly("tape", [](BackwardPass& pass) { return &pass.tape; }, py::return_value_policy::reference)
      // Each leaf, with the number of the gradient that it has, or -1.
      .def("leaves", [](BackwardPass& pass) {
        std::vector<std::pair<at::Tensor, int64_t>> leaves;
        for (size_t index = 0; index < pass.leaves.size(); ++index) leaves.emplace_back(pass.leaves[index]->variable, pass.earlier[index]);
        return leaves;
      })
      // Each tensor's cell or 0, its pending value, its offset and the width of its elements.
      .def("describe", [](BackwardPass& pass) {
        std::vector<std::array<int64_t, 4>> found;
        for (size_t index = 0; const Cell* cell : pass.cells) {
          const auto& tensor = pass.tensors[index++];
          found.push_back({reinterpret_cast<intptr_t>(cell), cell && cell->writer == &pass.tape ? cell->pending : -1, tensor.storage_offset(), int64_t(tensor.itemsize())});
        }
        return found;
      })
      .def("source_of", [](BackwardPass& pass, size_t tensor) {
        return to_python(locked(pass.tape, [&] { return pass.tape.source_of(*pass.tape.cell_for(pass.tensors.at(tensor))); }));
      })
      .def("offsets_for", &BackwardPass::offsets_for)
      .def("repeat", &BackwardPass::repeat);
}

void bind_device_tape(py::module_& module) {
  py::class_<DeviceTape, Tape>(module, "DeviceTape")
      .def_readwrite("after_strict_op", &DeviceTape::after_strict_op)
      .def_readwrite("after_debug_op", &DeviceTape::after_debug_op)
      .def_property_readonly("is_claimed", [](DeviceTape& tape) { return tape.is_claimed.load(); })
      // The tape on which the tensor is pending, or None, and the place just after its op.
      .def("writer_of", [](DeviceTape& tape, const at::Tensor& tensor) {
        return locked(tape, [&] {
          const Cell& cell = cell_of(tensor.storage());
          Tape* writer = cell.pending < 0 ? nullptr : cell.writer;
          return std::pair{static_cast<DeviceTape*>(writer), writer ? writer->place_after(cell.pending) : 0};
        });
      }, py::return_value_policy::reference)
      .def("source_of", [](DeviceTape& tape, const at::Tensor& tensor) {
        return to_python(locked(tape, [&] { return cell_of(tensor.storage()).source; }));
      })
      .def("assign", [](DeviceTape& tape, const at::Tensor& tensor, const TypeTuple& type, int64_t value, py::object facts,
                        uint64_t digest) {
        auto held = facts.is_none() ? nullptr : std::make_shared<Held>(py::make_tuple(facts));
        locked(tape, [&] {
          Cell& cell = cell_of(tensor.storage());
          tape.release(cell);
          cell.type = array_type(type);
          cell.value = value;
          if (held) (cell.source.origin = Origin::leaf(digest))->facts = held;
        });
      })
      .def("mark_as_state", [](DeviceTape& tape, const at::Tensor& tensor) {
        locked(tape, [&] { cell_of(tensor.storage()).is_state = true; });
      })
      .def("swap_storage", [](DeviceTape& tape, const at::Tensor& first, const at::Tensor& second) {
        const auto &left = first.storage(), &right = second.storage();
        size_t bytes = left.nbytes();
        locked(tape, [&] {
          left.set_data_ptr_noswap(right.set_data_ptr(std::move(left.mutable_data_ptr())));
          left.set_nbytes(right.nbytes());
          right.set_nbytes(bytes);
        });
      });
  module.attr("first_tape") = py::cast(&first_tape, py::return_value_policy::reference);
  module.def("own_tape", own_tape, py::return_value_policy::reference);
  module.def("forget_origins", [](int64_t first) { locked(first_tape, [&] { DeviceTape::forget_origins(first); }); });
  module.def("unwritten_bytes", DeviceTape::unwritten_bytes);
  module.def("find_own_tape", find_own_tape, py::return_value_policy::reference);
}

// A storage is named by its key, which is its address.
void bind_host_tape(py::module_& module) {
  auto find = [](HostTape& tape, uintptr_t key) { return tape.find(reinterpret_cast<guards::Storage*>(key)); };
  py::class_<HostTape, Tape>(module, "HostTape")
      .def_static("create", [] { return new HostTape; }, py::return_value_policy::reference)
      .def_readonly("is_open", &HostTape::is_open)
      .def_readonly("is_launching", &HostTape::is_launching)
      .def("landed", [](HostTape& tape) {
        Released released = locked(tape, [&] { return tape.is_launching = false, std::exchange(tape.retired, {}); });
      })
      .def("is_in_region", [=](HostTape& tape, uintptr_t key) {
        return locked(tape, [&] { return find(tape, key) != nullptr && find(tape, key)->is_in_region(); });
      })
      // The key and the value of each storage that is behind a finished value, or of one of them.
      .def("stale", [=](HostTape& tape, std::optional<uintptr_t> key) {
        return locked(tape, [&] {
          std::vector<std::pair<uintptr_t, int64_t>> found;
          auto add = [&](HostCell* cell) {
            if (cell && cell->stale && cell->pending < 0) found.emplace_back(reinterpret_cast<uintptr_t>(&cell->memory()), cell->value);
          };
          if (key) return add(find(tape, *key)), found;
          if (tape.pending == 0) tape.retire_the_dead();
          for (auto& [storage, cell] : tape.cells) add(&cell);
          return found;
        });
      })
      // That of a pending result which has no memory yet, and so no reader that a fill could disturb.
      .def("source_of", [=](HostTape& tape, uintptr_t key) {
        return to_python(locked(tape, [&] {
          HostCell* cell = find(tape, key);
          return cell && cell->pending >= 0 && cell->address == nullptr ? cell->source : Source{};
        }));
      })
      // These two do nothing if the storage has moved on from `value`.
      .def("fill", [=](HostTape& tape, uintptr_t key, int64_t value, py::array array) {
        void* data = const_cast<void*>(array.data());
        locked(tape, [&] {
          HostCell* cell = find(tape, key);
          if (cell == nullptr || !cell->stale || cell->value != value) return;
          TORCH_INTERNAL_ASSERT(array.nbytes() == cell->bytes);
          if (tape.fill(*cell, data, array.ptr())) array.inc_ref();
        });
      })
      .def("give_up", [=](HostTape& tape, uintptr_t key, int64_t value) {
        locked(tape, [&] {
          HostCell* cell = find(tape, key);
          if (cell != nullptr && cell->stale && cell->value == value) tape.give_up(*cell);
        });
      })
      .def("forget_settled", [](HostTape& tape) {
        Released released;
        locked(tape, [&] {
          if (tape.is_launching) return;
          if (tape.pending == 0) released.swap(tape.retired);
          tape.forget_if(released, [](HostCell& cell) { return !cell.stale && !cell.is_in_region(); });
        });
      });
}

void bind_scratch_tape(py::module_& module) {
  py::class_<ScratchTape, Tape>(module, "ScratchTape")
      .def(py::init())
      .def_readonly("inputs", &Tape::inputs)
      .def("add", [](ScratchTape& tape, const at::Tensor& tensor, int64_t value) {
        locked(tape, [&] { tape.add(tensor, value); });
      })
      .def("share", [](ScratchTape& tape, const at::Tensor& target, const at::Tensor& source) {
        Cell& cell = *tape.cell_for(target);
        cell.pending = tape.cell_for(source)->pending;
        cell.writer = &tape;
        cell.value = 0;
      })
      // Returns the call's result, its entry on the tape and its words.
      .def("record", [](ScratchTape& tape, const std::string& name, const std::string& overload, py::args values,
                        const py::kwargs& keywords) {
        const auto& schema = c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), overload.c_str()).schema();
        torch::jit::ToIValueAllowNumbersAsTensors numbers_too(true);
        auto stack = torch::jit::createStackForSchema(schema, values, keywords, std::nullopt);
        tape.program.clear();
        tape.numbers.clear();
        Route(tape, operator_for(schema), schema, stack, false).run();
        return py::make_tuple(torch::jit::createPyObjectForStack(std::move(stack)), tape.program, tape.numbers);
      });
}

}  // namespace
}  // namespace deferfuse

PYBIND11_MODULE(deferfuse_shim, module) {
  using namespace deferfuse;
  interpreter = getPyInterpreter();
  pthread_atfork([] { recording_lock.lock(); }, [] { recording_lock.unlock(); }, after_fork_in_child);
  module.attr("cpu_kernels") = py::capsule(reinterpret_cast<void*>(cpu::handler));
  module.attr("has_onednn") = &at::native::mkldnn_matmul != nullptr && &at::native::cpublas::brgemm != nullptr;
  module.def("keep_denormals", denormals::keep);
  module.attr("denormals_visitor") = py::capsule(reinterpret_cast<void*>(denormals::visitor));
  module.def("keep_large_blocks", large_blocks::serve);
  module.def("release_large_blocks", large_blocks::release);
  module.def("reserve_spares", large_blocks::reserve);
  module.def("spend_spares", [] { while (large_blocks::spend(0)) {} });
  module.attr("is_short_of_memory") = py::memoryview::from_memory(&large_blocks::is_short, 1);
  module.def("settle_for_writing", [](const at::Tensor& tensor) { settle(*host_storage(tensor), Access::kWrite); });
  py::class_<Plan, std::shared_ptr<Plan>>(module, "Plan")
      .def(py::init(&make_plan))
      .def_static("at_once", &Plan::at_once)
      .def_readwrite("seconds", &Plan::seconds)
      .def("track", [](Plan& plan, py::object meaning, int64_t unchecked_id, bool has_effect, bool runs_on_host, bool has_range) {
        plan.meaning = std::make_shared<Held>(meaning);
        plan.unchecked_id = unchecked_id, plan.checked = unchecked_id != plan.id;
        plan.has_effect = has_effect, plan.runs_on_host = runs_on_host, plan.has_range = has_range;
        Held::collect();
      })
      .def("bundle", [](Plan& plan, int64_t number, int64_t value_count, int64_t source, int64_t ops, int64_t weight,
                        Words places, Words shifts) {
        plan.bundle = Bundle{number, value_count, source, ops, weight, places, shifts};
      });
  py::class_<Mark, std::shared_ptr<Mark>>(module, "Mark")
      .def_readwrite("timed", &Mark::timed)
      .def_readonly("place", &Mark::place)
      .def_property_readonly("frontend", [](const Mark& mark) { return mark.tape->frontend; })
      .def_property_readonly("region", [](const Mark& mark) { return mark.region.load(); })
      .def_property(
          "reached", [](const Mark& mark) { return mark.reached.load(); },
          [](Mark& mark, double seconds) { mark.reached = seconds; });
  py::class_<Scope>(module, "Scope")
      .def(py::init<py::object>())
      .def("__enter__", &Scope::enter)
      .def("__exit__", [](Scope& scope, py::args) { scope.exit(); });
  bind_origin(module);
  bind_tape(module);
  bind_backward(module);
  bind_device_tape(module);
  bind_host_tape(module);
  bind_scratch_tape(module);
  module.def("start", [](py::object route, std::vector<double> marks) { router = route.release(), landmarks = marks; });
  module.def("install_device", install_device);
  module.def("activate_device", activate_device);
  module.def("parse_cuda_as_device", parse_cuda_as_device);
  module.def("activate_blocks", activate_blocks);
  module.def("name_comparers", [](const Names& packages) { entry_points::comparers = packages; });
  module.def("is_shared", [](const at::Tensor& tensor) {
    return locked(first_tape, [&] { return guards::is_exported(*host_storage(tensor)); });
  });
  module.def("guard_entry_point", entry_points::guard);
  module.def("open_tape", [] { return open_tape; }, py::return_value_policy::reference);
  module.def("is_holding_memory", HostTape::is_in_use);
  module.def("await_download", downloads::await);
  module.def("lacks_autograd_thread", [] { return Guard::was_absent.load(); });
  module.def("is_recording", is_recording);
  module.def("forget_plans", [] { locked(first_tape, [] { plans.clear(); }); });
  module.def("mark_of", [](uintptr_t event) { return Guard::event_at(reinterpret_cast<void*>(event)); });
  module.def("set_global_mode", [](int64_t mode) { global_mode = mode; });
  module.def("forget_signatures", [](const std::vector<std::string>& signatures) {
    std::lock_guard guard(recording_lock);
    for (const auto& bytes : signatures) {
      Signature words(bytes.size() / 8);
      std::memcpy(words.data(), bytes.data(), bytes.size());
      plans.erase(words);
    }
  });
  module.def("set_profiling", [](bool on) { profiling = on; });
  module.def("current_stream", [] { return current_stream; });
  module.def("default_generator", [] { return default_generator; });
  module.def("dtype", [](int code) { return c10::ScalarType(code); });
}
