#pragma once

#include <nanobind/nanobind.h>

namespace gradpool::python {

// Binds Owned<Model> as the class Model.
void BindModel(nanobind::module_& module);

}  // namespace gradpool::python
