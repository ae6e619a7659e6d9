#pragma once

#include <nanobind/nanobind.h>

namespace gradpool::python {

void BindLoader(nanobind::module_& module);

}  // namespace gradpool::python
