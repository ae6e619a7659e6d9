// Assertions on statuses and tensors, shared by all tests.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <stdexcept>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "gradpool/tensor.h"

namespace gradpool::test {

inline absl::Status StatusOf(const absl::Status& status) { return status; }

template <typename T>
absl::Status StatusOf(const absl::StatusOr<T>& result) {
  return result.status();
}

// The value of a call that should succeed. A failure ends the test with the status as its message.
template <typename T>
T Must(absl::StatusOr<T> result) {
  if (!result.ok()) throw std::runtime_error(result.status().ToString());
  return *std::move(result);
}

inline void Must(const absl::Status& status) {
  if (!status.ok()) throw std::runtime_error(status.ToString());
}

// EXPECT_TRUE(Fails(result, code, {"words", "in the message"})).
template <typename Result>
testing::AssertionResult Fails(const Result& result, absl::StatusCode code,
                               std::initializer_list<std::string> words = {}) {
  const absl::Status status = StatusOf(result);
  if (status.code() != code) {
    return testing::AssertionFailure() << "expected " << code << ", got " << status;
  }
  for (const std::string& word : words) {
    if (std::string(status.message()).find(word) == std::string::npos) {
      return testing::AssertionFailure() << "no \"" << word << "\" in " << status;
    }
  }
  return testing::AssertionSuccess();
}

inline Tensor Floats(const std::vector<float>& values) { return Tensor::Vector(values); }
inline Tensor Ids(const std::vector<int64_t>& values) { return Tensor::Vector(values); }

}  // namespace gradpool::test
