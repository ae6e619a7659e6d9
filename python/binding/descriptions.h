// What scripts/generate_python.py makes the package's optimizers and settings from.
#pragma once

#include <nanobind/nanobind.h>

namespace gradpool::python {

void BindDescriptions(nanobind::module_& module);

}  // namespace gradpool::python
