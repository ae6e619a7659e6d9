// The parts of the module that have files of their own.
#pragma once

#include <nanobind/nanobind.h>

namespace gradpool::python {

void BindDescriptions(nanobind::module_& module);
void BindGrouping(nanobind::module_& module);
void BindLoader(nanobind::module_& module);
void BindLocalSteps(nanobind::module_& module);
void BindModel(nanobind::module_& module);
void BindOverlay(nanobind::module_& module);
void BindPooling(nanobind::module_& module);
void BindServing(nanobind::module_& module);

}  // namespace gradpool::python
