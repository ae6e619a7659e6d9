// From the plain dicts that the package builds, to the C++ client's arguments. A dict's keys are
// the names of the struct's fields, and an enum is its number. All of these require the GIL.
#pragma once

#include <functional>
#include <type_traits>

#include "python/binding/call.h"
#include "python/binding/casters.h"

namespace gradpool::python {

void Read(nb::handle value, Tensor& out);
// An array, or for slices the tuple (indices, values, dense_shape).
void Read(nb::handle value, Gradient& out);
// Text or bytes.
void Read(nb::handle value, std::string& out);
// None for any shape.
void Read(nb::handle value, PartialShape& out);

// These three change only the fields that the dict names. The edit runs without the GIL.
std::function<void(Settings&)> ReadSettingsEdit(nb::handle fields);
void Read(nb::handle fields, Settings& out);
template <HasFields T>
void Read(nb::handle fields, T& out);

template <typename T>
void Read(nb::handle value, T& out) {
  if constexpr (std::is_enum_v<T>) {
    out = static_cast<T>(nb::cast<int>(value));
  } else {
    out = nb::cast<T>(value);
  }
}

template <typename T>
void Read(nb::handle value, std::optional<T>& out) {
  if (value.is_none()) return out.reset();
  Read(value, out.emplace());
}

template <typename T>
void Read(nb::handle value, std::map<std::string, T>& out) {
  for (const auto [key, item] : nb::cast<nb::dict>(value)) {
    Read(item, out[nb::cast<std::string>(key)]);
  }
}

template <HasFields T>
void Read(nb::handle fields, T& out) {
  const auto dict = nb::cast<nb::dict>(fields);
  Fields<T>::Visit(out, [&](const char* name, auto& member) {
    if (dict.contains(name)) Read(nb::object(dict[name]), member);
  });
}

template <typename T>
T FromPython(nb::handle value) {
  T out;
  Read(value, out);
  return out;
}

}  // namespace gradpool::python
