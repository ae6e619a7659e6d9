#pragma once

#include <chrono>
#include <stdexcept>
#include <string>
#include <thread>

namespace gradpool::test {

// Returns once `condition()` holds. If it never does, ends the test with `what` in the message.
template <typename Condition>
void WaitUntil(const std::string& what, Condition condition) {
  const auto give_up = std::chrono::steady_clock::now() + std::chrono::seconds(60);
  while (!condition()) {
    if (std::chrono::steady_clock::now() > give_up) {
      throw std::runtime_error("gave up waiting until " + what);
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

}  // namespace gradpool::test
