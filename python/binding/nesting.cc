#include "python/binding/nesting.h"

#include <nanobind/stl/string.h>

#include <utility>

#include "python/binding/arrays.h"

namespace gradpool::python {

namespace nb = nanobind;

namespace {

// `names` is a nested dict whose leaves are their own flat names. Puts the leaves of `tree` in
// `flat` under those. False if `tree` is not made of plain dicts, or has a key that `names` lacks.
bool FlattenLike(nb::handle names, nb::handle tree, const nb::dict& flat) {
  if (!PyDict_CheckExact(tree.ptr())) return false;
  Py_ssize_t position = 0;
  PyObject* key = nullptr;
  PyObject* value = nullptr;
  while (PyDict_Next(tree.ptr(), &position, &key, &value) != 0) {
    PyObject* name = PyUnicode_CheckExact(key) ? PyDict_GetItem(names.ptr(), key) : nullptr;
    if (name == nullptr) return false;
    if (PyDict_CheckExact(name)) {
      if (!FlattenLike(name, value, flat)) return false;
    } else if (PyDict_CheckExact(value)) {
      return false;  // A table may have the name of a branch.
    } else if (PyDict_SetItem(flat.ptr(), name, value) != 0) {
      throw nb::python_error();
    }
  }
  return true;
}

}  // namespace

Nesting::Nesting(const nb::dict& paths) {
  for (const auto [name, keys] : paths) {
    places_[nb::cast<std::string>(name)] = paths_.size();
    std::vector<nb::object>& path = paths_.emplace_back();
    for (const nb::handle key : keys) path.push_back(nb::borrow(key));
  }
}

nb::dict Nesting::Nest(NamedTensors tensors) const {
  std::vector<nb::object> leaves(paths_.size());
  // Both maps are sorted, so as a rule the next place is the one wanted.
  auto next = places_.begin();
  for (auto& [name, tensor] : tensors) {
    if (next == places_.end() || next->first != name) next = places_.find(name);
    if (next != places_.end()) leaves[(next++)->second] = ToArray(std::move(tensor));
  }
  return Assemble(leaves);
}

nb::dict Nesting::Nest(const nb::dict& values) const {
  std::vector<nb::object> leaves(paths_.size());
  for (const auto [name, value] : values) {
    const auto place = places_.find(nb::cast<std::string>(name));
    if (place != places_.end()) leaves[place->second] = nb::borrow(value);
  }
  return Assemble(leaves);
}

nb::dict Nesting::Assemble(const std::vector<nb::object>& leaves) const {
  nb::dict tree;
  for (size_t place = 0; place < leaves.size(); ++place) {
    if (!leaves[place].is_valid()) continue;
    const std::vector<nb::object>& path = paths_[place];
    nb::dict branch = tree;
    for (size_t depth = 0; depth + 1 < path.size(); ++depth) {
      if (!branch.contains(path[depth])) branch[path[depth]] = nb::dict();
      branch = nb::cast<nb::dict>(branch[path[depth]]);
    }
    branch[path.back()] = leaves[place];
  }
  return tree;
}

void BindNesting(nb::module_& module) {
  module.def("flatten_like", FlattenLike, nb::arg(), nb::arg().none(), nb::arg());
  nb::class_<Nesting>(module, "Nesting")
      .def(nb::init<const nb::dict&>())
      .def("nest", nb::overload_cast<const nb::dict&>(&Nesting::Nest, nb::const_));
}

}  // namespace gradpool::python
