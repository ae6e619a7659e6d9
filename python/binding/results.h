// From the C++ client's results to plain dicts, whose keys are the fields of the package's classes.
// All of these require the GIL.
#pragma once

#include "python/binding/call.h"
#include "python/binding/casters.h"
#include "python/binding/nesting.h"

namespace gradpool::python {

nb::object ToPython(const Tensor& tensor);
// An array, or for slices the tuple (indices, values, dense_shape).
nb::object ToPython(const Gradient& gradient);

// These differ from the dict of their Fields.
nb::dict ToPython(Snapshot snapshot, const Nesting& nesting);
nb::dict ToPython(StepResult result, const Nesting& nesting);
nb::dict ToPython(const Extra& extra);
nb::dict ToPython(const ModelState& state);
nb::dict ToPython(const ModelInfo& info);

template <HasFields T>
nb::dict ToPython(const T& value);

template <typename T>
  requires(!HasFields<T>)
nb::object ToPython(const T& value) {
  return nb::cast(value);
}

template <typename T>
nb::object ToPython(const std::optional<T>& value) {
  return value ? nb::object(ToPython(*value)) : nb::none();
}

template <typename T>
nb::dict ToPython(const std::map<std::string, T>& values) {
  nb::dict converted;
  for (const auto& [name, value] : values) converted[nb::cast(name)] = ToPython(value);
  return converted;
}

template <typename T>
nb::list ToPython(const std::vector<T>& values) {
  nb::list converted;
  for (const T& value : values) converted.append(ToPython(value));
  return converted;
}

template <HasFields T>
nb::dict ToPython(const T& value) {
  nb::dict fields;
  Fields<T>::Visit(value, [&](const char* name, const auto& one) { fields[name] = ToPython(one); });
  return fields;
}

// The dtype and shape of each variable, and of a row of each table; and each buffer's exported
// form.
nb::dict LayoutOf(const ModelSpec& spec);

}  // namespace gradpool::python
