// What gradpool and the references say, in one form, so that they can be compared.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "gradpool/tensor.h"
#include "tests/model/simulation/history.h"

namespace gradpool::simulation {

// Every variable, table and gradient has at most this many rows, of one number each.
inline constexpr int64_t kRows = 4;

// Numbers by name and row.
using Values = std::map<std::pair<std::string, int64_t>, double>;

Values RandomRows(History& history, const std::string& name, int percent_of_rows);
// The rows of `name`, with zeros for those that are absent.
Tensor ToDense(const Values& values, const std::string& name);
IndexedSlices ToSlices(const Values& values, const std::string& name);
void AddTo(Values& values, const std::string& name, const Gradient& gradient);
void FillWithZeros(Values& values, const std::string& name);
// What the header of a call tells of a gradient.
Tensor OutlineOf(const Tensor& tensor);
IndexedSlices OutlineOf(const IndexedSlices& slices);
std::string ToString(const Values& values);

// A call leaves the fields that mean nothing to it as they are.
struct Answer {
  absl::StatusCode code = absl::StatusCode::kOk;
  bool undecided = false;  // A preview needs the elements.
  bool accepted = false;
  uint64_t incarnation = 0;
  int64_t step = 0;
  int64_t count = 0;
  Values values;
};

// Fails the history unless the two agree, but for rounding.
void Compare(History& history, const Answer& actual, const Answer& expected,
             const std::string& what);

// A call that is answered through a callback.
struct Wait {
  std::string name;
  uint64_t id = 0;                 // For Cancel.
  std::optional<Answer> expected;  // The reference sets it when the answer is due.
  bool cancelled = false;
  bool superseded = false;  // By a retry, so that Aborted will also do.
  std::vector<Answer> answers;
  size_t checked = 0;

  bool is_parked() const { return !expected && !cancelled; }
};

using WaitPtr = std::shared_ptr<Wait>;

// Checks that no wait is answered early, wrongly or twice. If `at_rest`, none may be overdue.
void CheckAnswers(History& history, const std::vector<WaitPtr>& waits, bool at_rest);

}  // namespace gradpool::simulation
