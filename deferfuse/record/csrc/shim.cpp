// The shim's Python module: registration, and access to the tape.
#include <pthread.h>
#include <torch/csrc/PyInterpreter.h>

#include "kernels.h"
#include "repeat.h"

namespace deferfuse {
namespace {

using Key = c10::DispatchKey;
using Names = std::vector<std::string>;

// Libraries are leaked: destroying one would remove its kernels.
torch::Library& library(const char* space, Key key) {
  return *new torch::Library(torch::Library::IMPL, space, key, __FILE__, __LINE__);
}

void refuse_layout(const c10::OperatorHandle& handle, torch::jit::Stack*) {
  TORCH_CHECK_NOT_IMPLEMENTED(false, handle.schema().name(), ": sparse, quantized and nested tensors are not "
                              "supported on the tpu device. Keep them on the CPU, or make them dense first.");
}

void install(py::object module, const Names& metadata_ops) {
  callbacks = module.release();
  interpreter = getPyInterpreter();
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
    aten.impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<&metadata_kernel>());
  // Attention takes the route that it takes on the CPU, and so has the same strides.
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(&at::native::_fused_sdp_choice_cpp);

  library("_", Key::PrivateUse1).fallback(torch::CppFunction::makeFromBoxedFunction<&fallback_kernel>());
  library("_", Key::AutocastPrivateUse1).fallback(torch::CppFunction::makeFallthrough());
  for (Key key : {Key::SparsePrivateUse1, Key::SparseCsrPrivateUse1, Key::QuantizedPrivateUse1,
                  Key::NestedTensorPrivateUse1})
    library("_", key).fallback(torch::CppFunction::makeFromBoxedFunction<&refuse_layout>());
}

void activate(const Names& whole_ops, const std::vector<Names>& autocast_ops, std::vector<double> marks,
              py::object after) {
  // Composite kernels outrank a backend fallback, so an operator is taken whole only by name.
  auto& aten = library("aten", Key::PrivateUse1);
  for (const auto& name : whole_ops)
    aten.impl(name.c_str(), torch::CppFunction::makeFromBoxedFunctor(std::make_unique<NamedKernel>()));
  auto& autocast = library("aten", Key::AutocastPrivateUse1);
  for (size_t policy = 0; policy < autocast_ops.size(); ++policy)
    for (const auto& name : autocast_ops[policy])
      autocast.impl(name.c_str(), torch::CppFunction::makeFromBoxedFunctor(std::make_unique<AutocastKernel>(policy)));
  landmarks = std::move(marks);
  after_op = after.release();
  active = true;
}

using TypeTuple = std::pair<Words, c10::ScalarType>;
ArrayType array_type(const TypeTuple& type) { return {Sizes(type.first), type.second}; }

std::shared_ptr<Plan> make_plan(
    int64_t id, Words reads, Words offsets, const std::vector<std::pair<int64_t, TypeTuple>>& writes,
    const std::vector<std::tuple<TypeTuple, Words, Words, size_t>>& fresh,
    const std::vector<std::array<int64_t, 3>>& slots, const std::vector<std::tuple<int64_t, bool, Words>>& returns,
    bool random, bool checked, bool repeatable) {
  auto plan = std::make_shared<Plan>(Plan{id, reads, offsets, {}, {}, {}, {}, random, checked, repeatable});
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

// cut(region_type, queue, first): queues the region here, where Ctrl-C cannot come in between.
// It runs for every op in Strict mode, so it does without pybind11's argument handling.
PyObject* cut(PyObject*, PyObject* const* arguments, Py_ssize_t) {
  thread_local Cut cut;
  int64_t pending;
  {
    std::lock_guard guard(tape.lock);
    pending = tape.pending;
    tape.sweep();
    if (pending > 0) tape.cut(PyLong_AsLongLong(arguments[2]), cut);
  }
  if (pending == 0) Py_RETURN_FALSE;
  // Bytes and ints cannot start a garbage collection, whose finalizers might cut again. Tuples can.
  int collecting = PyGC_Disable();
  PyObject* fields[] = {PyBytes_FromStringAndSize(cut.fingerprint.data(), cut.fingerprint.size()),
                        tuple_of(cut.inputs), Py_NewRef(arguments[2]), tuple_of(cut.dropped), tuple_of(cut.consumed),
                        bytes_of(cut.numbers), bytes_of(cut.offsets), tuple_of(cut.lines)};
  auto* type = reinterpret_cast<PyTypeObject*>(arguments[0]);
  PyObject* region = type->tp_alloc(type, std::size(fields));
  for (size_t index = 0; index < std::size(fields); ++index) PyTuple_SET_ITEM(region, index, fields[index]);
  int failed = PyList_Append(arguments[1], region);
  Py_DECREF(region);
  if (collecting) PyGC_Enable();
  return failed ? nullptr : Py_NewRef(Py_True);
}

// Runs `function` on the swept tape under its lock. It must not touch Python.
template <typename Function>
auto locked(Function function) {
  std::lock_guard guard(tape.lock);
  tape.sweep();
  return function();
}

void add_tape_access(py::module_& module) {
  static PyMethodDef methods[] = {{"cut", reinterpret_cast<PyCFunction>(cut), METH_FASTCALL, nullptr}, {}};
  PyModule_AddFunctions(module.ptr(), methods);
  module.def("counts", [] { return locked([] { return std::pair{tape.recorded, tape.pending}; }); });
  module.def("collect", [] { return locked([] { return std::exchange(tape.dropped, {}); }); });
  module.def("forget_plans", [] { locked([] { plans.clear(); }); });
  module.def("tokens", [] { return py::reinterpret_steal<py::object>(bytes_of(locked([] { return tape.tokens; }))); });
  module.def("follow", [](const std::string& tokens, int64_t checkpoint) {
    locked([&] {
      tape.expected.resize(tokens.size() / 8);
      std::memcpy(tape.expected.data(), tokens.data(), tokens.size());
      tape.matched = 0;
      tape.checkpoint = checkpoint;
    });
  });
  module.def("peek", [](const std::vector<at::Tensor>& tensors) {
    return locked([&] {
      Words values;
      for (const auto& tensor : tensors) values.push_back(cell_of(tensor.storage()).pending);
      if (tensors.empty()) for (const Cell* cell : tape.value_cells) if (cell) values.push_back(cell->pending);
      return std::tuple{tape.program, tape.pending, tape.offsets, values};
    });
  });
  module.def("inspect", [](const at::Tensor& tensor) {
    Cell cell = locked([&] { return cell_of(tensor.storage()); });
    return std::tuple{Words(cell.type.shape.begin(), cell.type.shape.end()), cell.type.dtype, cell.value,
                      cell.pending >= 0};
  });
  module.def("assign", [](const at::Tensor& tensor, const TypeTuple& type, int64_t value) {
    locked([&] {
      Cell& cell = cell_of(tensor.storage());
      tape.release(cell);
      cell.type = array_type(type);
      cell.value = value;
    });
  });
  module.def("swap_storage", [](const at::Tensor& first, const at::Tensor& second) {
    const auto &left = first.storage(), &right = second.storage();
    size_t bytes = left.nbytes();
    locked([&] {
      left.set_data_ptr_noswap(right.set_data_ptr(std::move(left.mutable_data_ptr())));
      left.set_nbytes(right.nbytes());
      right.set_nbytes(bytes);
    });
  });
}

}  // namespace
}  // namespace deferfuse

PYBIND11_MODULE(deferfuse_shim, module) {
  using namespace deferfuse;
  py::class_<Plan, std::shared_ptr<Plan>>(module, "Plan")
      .def(py::init(&make_plan))
      .def("bundle", [](Plan& plan, int64_t number, int64_t value_count, Words places, Words shifts, Words lines) {
        plan.bundle = Bundle{number, value_count, places, shifts, lines};
      });
  py::class_<Mark, std::shared_ptr<Mark>>(module, "Mark")
      .def_readwrite("timed", &Mark::timed)
      .def_property_readonly("region", [](const Mark& mark) { return mark.region.load(); })
      .def_property(
          "reached", [](const Mark& mark) { return mark.reached.load(); },
          [](Mark& mark, double seconds) { mark.reached = seconds; });
  module.def("mark_of", [](uintptr_t event) { return Guard::event_at(reinterpret_cast<void*>(event)); });
  module.def("install", install);
  module.def("activate", activate);
  module.def("set_global_mode", [](int64_t mode) { global_mode = mode; });
  module.def("set_profiling", [](bool on) { profiling = on; });
  module.def("current_stream", [] { return current_stream; });
  module.def("default_generator", [] { return default_generator; });
  module.def("dtype", [](int code) { return c10::ScalarType(code); });
  add_tape_access(module);
}
