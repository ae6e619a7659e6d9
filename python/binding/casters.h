// How gradpool's small value types look in Python. The package checks what a user passes, so these
// see only well-formed values.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "absl/time/time.h"
#include "gradpool/results.h"
#include "gradpool/shape.h"

namespace nanobind::detail {

template <>
struct type_caster<gradpool::Shape> : list_caster<gradpool::Shape, int64_t> {};

// The tuple (incarnation, step, revision).
template <>
struct type_caster<gradpool::Bookmark> {
  NB_TYPE_CASTER(gradpool::Bookmark, const_name("tuple[int, int, int]"))
  using Fields = std::tuple<uint64_t, int64_t, uint64_t>;

  bool from_python(handle source, uint32_t flags, cleanup_list* cleanup) noexcept {
    make_caster<Fields> fields;
    if (!fields.from_python(source, flags, cleanup)) return false;
    std::tie(value.incarnation, value.step, value.revision) = fields.operator cast_t<Fields>();
    return true;
  }

  static handle from_cpp(const gradpool::Bookmark& bookmark, rv_policy policy,
                         cleanup_list* cleanup) noexcept {
    return make_caster<Fields>::from_cpp(
        Fields(bookmark.incarnation, bookmark.step, bookmark.revision), policy, cleanup);
  }
};

// Seconds.
template <>
struct type_caster<absl::Duration> {
  NB_TYPE_CASTER(absl::Duration, const_name("float"))

  bool from_python(handle source, uint32_t flags, cleanup_list* cleanup) noexcept {
    make_caster<double> seconds;
    if (!seconds.from_python(source, flags, cleanup)) return false;
    value = absl::Seconds(seconds.value);
    return true;
  }

  static handle from_cpp(absl::Duration duration, rv_policy, cleanup_list*) noexcept {
    return PyFloat_FromDouble(absl::ToDoubleSeconds(duration));
  }
};

}  // namespace nanobind::detail
