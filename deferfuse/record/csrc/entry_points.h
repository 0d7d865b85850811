// Guards PyTorch's C functions that use a tensor's memory without calling an op, such as `tolist`.
// deferfuse/compat/patches.py lists them.
//
// Each function object stays the same one, and only what it calls changes. So names that were
// imported earlier are covered, and Dynamo and `__torch_function__` know it as before.
#pragma once

#include <torch/csrc/Exceptions.h>
#include <torch/csrc/Storage.h>
#include <torch/csrc/autograd/python_variable.h>

#include "downloads.h"
#include "host_tape.h"

namespace deferfuse::entry_points {

enum Use { kReads, kWrites, kExports, kAddresses };

struct Entry {
  PyMethodDef guarded, *original;
  Use use;
};
constexpr size_t kMost = 24;
inline std::array<Entry, kMost> entries;
inline size_t count = 0;

// The packages that take an address only to compare it, or use it before their next op.
inline auto& comparers = *new std::vector<std::string>;

inline bool is_called_by_comparer() {
  auto frame = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  // A typed storage passes the call on.
  if (frame && py::str(frame.attr("f_code").attr("co_name")).equal(py::str("data_ptr"))) frame = frame.attr("f_back");
  if (!frame || frame.is_none()) return false;
  std::string module = py::str(frame.attr("f_globals").attr("get")("__name__"));
  return std::count(comparers.begin(), comparers.end(), module.substr(0, module.find('.')));
}

inline void prepare(PyObject* object, Use use) {
  if (object == nullptr || (use < kExports && !HostTape::is_in_use() && downloads::handle == 0)) return;
  if (PyTuple_CheckExact(object) || PyDict_CheckExact(object)) {
    for (py::handle item : PyDict_CheckExact(object) ? py::handle(object).attr("values")() : py::reinterpret_borrow<py::object>(object))
      prepare(item.ptr(), use);
    return;
  }
  guards::Storage* storage = nullptr;
  if (THPVariable_Check(object)) storage = host_storage(THPVariable_Unpack(object));
  else if (THPStorage_Check(object)) storage = THPStorage_Unpack(object).unsafeGetStorageImpl();
  if (storage == nullptr || storage->device_type() != c10::kCPU) return;
  if (downloads::handle != 0 && (use != kAddresses || !is_called_by_comparer())) downloads::before_use(storage);
  settle(*storage, use == kReads ? Access::kRead : Access::kWrite);
  if (use < kExports || (use == kAddresses && is_called_by_comparer())) return;
  std::lock_guard guard(recording_lock);
  guards::mark_exported(*storage);
}

template <size_t number>
PyObject* guarded(PyObject* self, PyObject* arguments, PyObject* keywords) {
  HANDLE_TH_ERRORS
  const Entry& entry = entries[number];
  bool has_keywords = entry.original->ml_flags & METH_KEYWORDS;
  for (PyObject* object : {self, arguments, has_keywords ? keywords : nullptr}) prepare(object, entry.use);
  if (!has_keywords) return entry.original->ml_meth(self, arguments);
  return reinterpret_cast<PyCFunctionWithKeywords>(entry.original->ml_meth)(self, arguments, keywords);
  END_HANDLE_TH_ERRORS
}

template <size_t number>
PyObject* guarded_without_keywords(PyObject* self, PyObject* arguments) {
  return guarded<number>(self, arguments, nullptr);
}

template <size_t... numbers>
PyCFunction guard_number(size_t number, bool has_keywords, std::index_sequence<numbers...>) {
  PyCFunction with[] = {reinterpret_cast<PyCFunction>(guarded<numbers>)...};
  PyCFunction without[] = {guarded_without_keywords<numbers>...};
  return (has_keywords ? with : without)[number];
}

inline void guard(py::handle function, int use) {
  PyObject* object = function.ptr();
  bool is_method = Py_IS_TYPE(object, &PyMethodDescr_Type);
  TORCH_CHECK_TYPE(is_method || PyCFunction_Check(object), std::string(py::repr(function)), " is not written in C.");
  PyMethodDef*& definition = is_method ? reinterpret_cast<PyMethodDescrObject*>(object)->d_method
                                       : reinterpret_cast<PyCFunctionObject*>(object)->m_ml;
  TORCH_CHECK_TYPE(!(definition->ml_flags & METH_FASTCALL) && count < kMost, definition->ml_name, " cannot be guarded.");
  Entry& entry = entries[count] = {*definition, definition, Use(use)};
  entry.guarded.ml_meth = guard_number(count++, definition->ml_flags & METH_KEYWORDS, std::make_index_sequence<kMost>());
  definition = &entry.guarded;
}

}  // namespace deferfuse::entry_points
