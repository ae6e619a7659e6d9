// How a thread that works on the disk waits for the rest of the daemon.
#pragma once

#include <chrono>
#include <functional>
#include <future>
#include <memory>
#include <utility>

#include "base/memory/out_of_memory.h"
#include "base/status.h"

namespace gradpool::server {

// Asked now and then during a wait, which a failure ends. A model's strand may be waiting for a
// shard that will never answer.
using KeepWaiting = std::function<absl::Status()>;

// A callback that fulfils `future`.
template <typename T>
auto SetterOf(std::future<T>& future) {
  const auto promise = std::make_shared<std::promise<T>>();
  future = promise->get_future();
  return [promise](auto value) { promise->set_value(std::move(value)); };
}

template <typename T>
absl::StatusOr<T> AwaitFuture(std::future<absl::StatusOr<T>>& future,
                              const KeepWaiting& keep_waiting) {
  constexpr auto kAskEvery = std::chrono::milliseconds(20);
  do {
    GP_RETURN_IF_ERROR(keep_waiting());
  } while (future.wait_for(kAskEvery) != std::future_status::ready);
  try {
    return future.get();
  } catch (const std::future_error&) {
    return OutOfMemory();  // The task that had the callback was given up.
  }
}

}  // namespace gradpool::server
