// A table's options, and the names in its rows' state.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "gradpool/spec.h"
#include "spec/optimizer_kinds.h"

namespace gradpool {

// What admission and eviction remember, beside the optimizer's state. docs/tables.md has the forms.
inline constexpr char kIdleName[] = "idle";
inline constexpr char kLastUsedName[] = "last_used";
inline constexpr char kLastUsedAtName[] = "last_used_at";
inline constexpr char kSightingsName[] = "sightings";
inline constexpr int64_t kSightingsWidth = 3;

inline bool HasRowForEachId(std::string_view state_name) {
  return !IsTallyName(state_name) && state_name != kSightingsName;
}

// The seed of a table that is given none. Cursors depend on it too.
uint64_t HashOfName(std::string_view table);

// The names of the options that differ.
std::vector<std::string> ChangedOptions(const Table& before, const Table& after);

void CopyOptions(const Table& from, const std::vector<std::string>& names, Table& to);

// `base` with the named options copied from `values`, validated. InvalidArgument for any but those
// of admission and eviction.
absl::StatusOr<Table> MergeOptions(Table base, const Table& values,
                                   const std::vector<std::string>& names);

}  // namespace gradpool
