// A table's weights in this process, for serving.
//
//   gradpool::Mirror users;
//   while (true) {
//     auto changes = model.Changes("user", users.cursor());
//     if (changes.ok()) users.Apply(*changes).IgnoreError();
//     ...
//   }
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "gradpool/results.h"

namespace gradpool {

// Equals the table as of the last changes that it was given. Thread-safe: each lookup is of one
// step, and waits only while changes are applied.
class Mirror {
 public:
  struct Rows {
    Tensor rows;   // The shape of the ids, and then the table's dim.
    Tensor found;  // Bools in the shape of the ids.
    int64_t step = 0;
  };

  Mirror();
  Mirror(Mirror&&) noexcept;
  Mirror& operator=(Mirror&&) noexcept;
  ~Mirror();

  // For Model::Changes. It is "" at first.
  std::string cursor() const;
  int64_t size() const;

  // InvalidArgument unless the changes are full, or those since cursor().
  absl::Status Apply(const TableChanges& changes);
  // A copy of all its rows, as full changes. No value before the first Apply.
  std::optional<TableChanges> Contents() const;

  // `ids` is int64. One with no row reads as `otherwise`, a scalar or a row, or as zeros.
  // FailedPrecondition before the first Apply.
  absl::StatusOr<Rows> Lookup(const Tensor& ids,
                              const std::optional<Tensor>& otherwise = std::nullopt) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace gradpool
