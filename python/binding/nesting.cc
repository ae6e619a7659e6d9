#include "python/binding/nesting.h"

#include <nanobind/stl/string.h>

#include <utility>

#include "python/binding/arrays.h"

namespace gradpool::python {

namespace nb = nanobind;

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
  nb::class_<Nesting>(module, "Nesting")
      .def(nb::init<const nb::dict&>())
      .def("nest", nb::overload_cast<const nb::dict&>(&Nesting::Nest, nb::const_));
}

}  // namespace gradpool::python
