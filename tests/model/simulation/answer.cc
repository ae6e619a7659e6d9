#include "tests/model/simulation/answer.h"

#include <algorithm>
#include <cmath>
#include <tuple>

#include "absl/strings/str_cat.h"

namespace gradpool::simulation {
namespace {

auto ExactFields(const Answer& a) {
  return std::tie(a.code, a.undecided, a.accepted, a.incarnation, a.step, a.count);
}

std::string Show(const Answer& answer) {
  if (answer.code != absl::StatusCode::kOk) return absl::StatusCodeToString(answer.code);
  if (answer.undecided) return "undecided";
  return absl::StrCat("accepted=", answer.accepted, " incarnation=", answer.incarnation,
                      " step=", answer.step, " count=", answer.count, ToString(answer.values));
}

}  // namespace

Values RandomRows(History& history, const std::string& name, int percent_of_rows) {
  Values values;
  for (int64_t row = 0; row < kRows; ++row) {
    if (history.Percent(percent_of_rows)) values[{name, row}] = history.Between(-99, 99);
  }
  return values;
}

Tensor ToDense(const Values& values, const std::string& name) {
  std::vector<double> rows(kRows);
  for (const auto& [cell, value] : values) {
    if (cell.first == name) rows[cell.second] = value;
  }
  return Tensor::Of<double>({kRows, 1}, rows);
}

IndexedSlices ToSlices(const Values& values, const std::string& name) {
  std::vector<int64_t> indices;
  std::vector<double> rows;
  for (const auto& [cell, value] : values) {
    if (cell.first != name) continue;
    indices.push_back(cell.second);
    rows.push_back(value);
  }
  return {Tensor::Vector(indices), Tensor::Of<double>({std::ssize(rows), 1}, rows)};
}

void AddTo(Values& values, const std::string& name, const Gradient& gradient) {
  const auto* slices = std::get_if<IndexedSlices>(&gradient);
  const auto rows = (slices ? slices->values : std::get<Tensor>(gradient)).values<double>();
  for (int64_t i = 0; i < std::ssize(rows); ++i) {
    values[{name, slices ? slices->indices.values<int64_t>()[i] : i}] += rows[i];
  }
}

void FillWithZeros(Values& values, const std::string& name) {
  for (int64_t row = 0; row < kRows; ++row) values.try_emplace({name, row}, 0);
}

Tensor OutlineOf(const Tensor& tensor) { return Tensor::Outline(tensor.dtype(), tensor.shape()); }

IndexedSlices OutlineOf(const IndexedSlices& slices) {
  return {OutlineOf(slices.indices), OutlineOf(slices.values)};
}

std::string ToString(const Values& values) {
  std::string text;
  for (const auto& [cell, value] : values) {
    absl::StrAppend(&text, " ", cell.first, cell.second, "=", value);
  }
  return text;
}

void Compare(History& history, const Answer& actual, const Answer& expected,
             const std::string& what) {
  const auto close = [](const auto& a, const auto& b) {
    return a.first == b.first && std::abs(a.second - b.second) < 1e-8;
  };
  if (ExactFields(actual) == ExactFields(expected) &&
      std::ranges::equal(actual.values, expected.values, close)) {
    return;
  }
  history.Fail(absl::StrCat("the answer to ", what, "\n  is        ", Show(actual),
                            "\n  should be ", Show(expected)));
}

void CheckAnswers(History& history, const std::vector<WaitPtr>& waits, bool at_rest) {
  for (const WaitPtr& wait : waits) {
    if (wait->answers.empty()) {
      if (at_rest && wait->expected) history.Fail("no answer to " + wait->name);
      continue;
    }
    if (std::exchange(wait->checked, wait->answers.size()) == wait->answers.size()) continue;
    const Answer& answer = wait->answers.front();
    if (wait->answers.size() > 1) {
      history.Fail("two answers to " + wait->name);
    } else if (!wait->expected) {
      history.Fail("no answer is due to " + wait->name + ", but it got " + Show(answer));
    } else if (!wait->superseded || answer.code != absl::StatusCode::kAborted) {
      Compare(history, answer, *wait->expected, wait->name);
    }
  }
}

}  // namespace gradpool::simulation
