// From the plain dicts that the package builds, to the C++ client's arguments. A dict's keys are
// the names of the struct's fields, and an enum is its number. All of these require the GIL.
#pragma once

#include <nanobind/nanobind.h>

#include <functional>

#include "gradpool/results.h"
#include "gradpool/spec.h"

namespace gradpool::python {

// An array, or for slices the tuple (indices, values, dense_shape).
Gradient ReadGradient(nanobind::handle gradient);

NamedTensors ReadTensors(nanobind::handle arrays);
NamedGradients ReadGradients(nanobind::handle gradients);
TableRows ReadRows(nanobind::handle rows);
ModelState ReadState(nanobind::handle state);
Extras ReadExtras(nanobind::handle extras);
Dataset ReadDataset(nanobind::handle fields);
AccumulatorSpec ReadAccumulatorSpec(nanobind::handle fields);

// These two change only the fields that the dict names. The edit runs without the GIL.
std::function<void(Settings&)> ReadSettingsEdit(nanobind::handle fields);
void ReadSpec(nanobind::handle fields, ModelSpec& spec);

}  // namespace gradpool::python
