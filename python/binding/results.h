// From the C++ client's results to plain dicts, whose keys are the fields of the package's classes.
// All of these require the GIL.
#pragma once

#include <nanobind/nanobind.h>

#include "gradpool/results.h"
#include "python/binding/nesting.h"

namespace gradpool::python {

// An array, or for slices the tuple (indices, values, dense_shape).
nanobind::object ToPython(const Gradient& gradient);

nanobind::dict ToPython(const Verdict& verdict);
nanobind::dict ToPython(Snapshot snapshot, const Nesting& nesting);
nanobind::dict ToPython(StepResult result, const Nesting& nesting);
nanobind::dict ToPython(const LookupResult& result);
nanobind::dict ToPython(const StepGradient& gradient);
nanobind::dict ToPython(const TableRows& rows);
nanobind::dict ToPython(const ModelState& state);
nanobind::dict ToPython(const PartClaim& claim);
nanobind::dict ToPython(const AccumulatorInfo& info);
nanobind::dict ToPython(const ModelInfo& info);
nanobind::dict ToPython(const CheckpointInfo& info);
nanobind::dict ToPython(const ServerInfo& info);

// The dtype and shape of each variable, and of a row of each table; and each buffer's exported
// form.
nanobind::dict LayoutOf(const ModelSpec& spec);

}  // namespace gradpool::python
