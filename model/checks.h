// What can be told about a call from the model's spec alone.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "gradpool/results.h"
#include "model/layout.h"
#include "model/optimizers/rule.h"

namespace gradpool {

struct VariableEdit {
  NamedTensors values;
  NamedTensors masks;  // For some of the values: which elements are to be replaced.
};

// The checks accept outlines, of which they check all but the elements. Immutable.
class ModelChecks {
 public:
  explicit ModelChecks(std::shared_ptr<const ModelSpec> spec);

  const Layout& layout() const { return layout_; }
  // The rule at creation, or null for a buffer and where the caller is the optimizer.
  const Rule* FirstRuleOf(const Layout::Entry& entry) const { return RuleOf(entry, first_rules_); }

  absl::Status CheckAssign(const NamedTensors& values) const;
  absl::Status CheckEdit(const VariableEdit& edit) const;
  // Returns the bytes of the rows that a lookup would give.
  absl::StatusOr<uint64_t> CheckLookup(const NamedTensors& ids) const;
  absl::Status CheckImport(const std::string& table, const TableRows& rows) const;
  absl::Status CheckDelete(const std::string& table, const Tensor& ids) const;
  absl::Status CheckExport(const std::string& table, int64_t part, int64_t parts) const;
  absl::Status CheckState(const ModelState& state) const;

 protected:
  static const Rule* RuleOf(const Layout::Entry& entry, const std::map<std::string, Rule>& rules);
  static Shape RowsShape(const Tensor& ids, const Layout::Entry& table);

  const Layout layout_;
  const std::map<std::string, Rule> first_rules_;  // By owner.
};

}  // namespace gradpool
