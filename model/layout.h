// A model's variables and tables, numbered.
#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "gradpool/spec.h"

namespace gradpool {

// Numbers the variables in the order of their names, and then the tables, so that a step can keep
// its work in arrays. Any two layouts of one spec agree. Immutable.
class Layout {
 public:
  enum class Role { kTrained, kAveraged, kAssigned, kTable };

  struct Entry {
    std::string name;
    Role role;
    DType dtype;
    Shape shape;        // A table's is [kUnknownDim, dim].
    size_t row_size;    // The elements under one index of the first axis. 1 for a scalar.
    std::string owner;  // Its key in HyperparametersByGroup.

    bool is_buffer() const { return role == Role::kAveraged || role == Role::kAssigned; }
    // Whether a push or an import may bring values of this dtype.
    bool Takes(DType other) const;
    // `shape` with another number of rows.
    Shape ShapeOfRows(int64_t rows) const;
    // `status`, prefixed with `variable "w"` or `table "t"` if it is a failure.
    absl::Status Blame(const absl::Status& status) const;
  };

  // The spec must be valid.
  explicit Layout(std::shared_ptr<const ModelSpec> spec);
  Layout(const Layout&) = delete;
  Layout& operator=(const Layout&) = delete;

  const ModelSpec& spec() const { return *spec_; }
  size_t size() const { return entries_.size(); }
  size_t num_variables() const { return spec_->variables.size(); }
  const Entry& operator[](size_t number) const { return entries_[number]; }

  // Requires that the name is known.
  size_t NumberOf(const std::string& name) const { return numbers_.at(name); }
  // The same, or size() for an unknown name. It is quick if the answer is `guess`, as the number
  // after the last one mostly is for names in their order.
  size_t NumberOf(const std::string& name, size_t guess) const {
    if (guess < size() && entries_[guess].name == name) return guess;
    const auto found = numbers_.find(name);
    return found == numbers_.end() ? size() : found->second;
  }
  // These fail with InvalidArgument, which lists the names that there are.
  absl::StatusOr<const Entry*> Find(const std::string& name) const;
  absl::StatusOr<const Entry*> FindVariable(const std::string& name) const;
  absl::StatusOr<const Entry*> FindTable(const std::string& name) const;

 private:
  std::shared_ptr<const ModelSpec> spec_;
  std::vector<Entry> entries_;
  absl::flat_hash_map<std::string_view, size_t> numbers_;
};

// InvalidArgument, naming `what`, unless the tensor has this dtype and shape.
absl::Status CheckForm(const Tensor& tensor, DType dtype, const Shape& shape,
                       std::string_view what);

// InvalidArgument, naming `what`, if the tensor holds NaN or infinity. An outline passes.
absl::Status CheckFinite(const Tensor& tensor, std::string_view what);

}  // namespace gradpool
