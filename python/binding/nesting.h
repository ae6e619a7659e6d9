// From a model's flat names to the nested dicts that its user sees.
#pragma once

#include <nanobind/nanobind.h>

#include <map>
#include <string>
#include <vector>

#include "gradpool/tensor.h"

namespace gradpool::python {

// Its keys are made once, so that a step with hundreds of variables makes and hashes no strings.
// Every method requires the GIL.
class Nesting {
 public:
  // `paths` has, for each name in the order wanted, the list of keys that leads to it.
  explicit Nesting(const nanobind::dict& paths);

  // Both leave out a name that has no path.
  nanobind::dict Nest(NamedTensors tensors) const;
  nanobind::dict Nest(const nanobind::dict& values) const;

 private:
  // `leaves` is parallel to `paths_`, and null where there is no value.
  nanobind::dict Assemble(const std::vector<nanobind::object>& leaves) const;

  std::vector<std::vector<nanobind::object>> paths_;
  std::map<std::string, size_t> places_;  // In `paths_`.
};

void BindNesting(nanobind::module_& module);

}  // namespace gradpool::python
