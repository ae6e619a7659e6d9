#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <stdexcept>
#include <utility>

#include "tests/support/matchers.h"

namespace gradpool::test {

// A call that is answered through a callback, on the test's own thread.
template <typename T>
class Pending {
 public:
  std::function<void(absl::StatusOr<T>)> Callback() const {
    return [answer = answer_](absl::StatusOr<T> result) {
      EXPECT_FALSE(answer->has_value()) << "a call was answered twice";
      answer->emplace(std::move(result));
    };
  }

  bool is_waiting() const { return !answer_->has_value(); }

  // These two end the test if there is no such thing.
  absl::StatusOr<T>& result() const {
    if (is_waiting()) throw std::runtime_error("the call is still waiting");
    return **answer_;
  }
  T& value() const {
    Must(result().status());
    return *result();
  }

  uint64_t id = 0;  // For Cancel.

 private:
  std::shared_ptr<std::optional<absl::StatusOr<T>>> answer_ =
      std::make_shared<std::optional<absl::StatusOr<T>>>();
};

}  // namespace gradpool::test
