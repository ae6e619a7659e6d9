#pragma once

#include <cstddef>
#include <functional>

#include "absl/functional/function_ref.h"

namespace gradpool {

// Somewhere to run work. Implementations are thread-safe.
class Executor {
 public:
  virtual ~Executor() = default;

  // Runs `task` later, in no particular order with other tasks. Callers hold no lock.
  virtual void Post(std::function<void()> task) = 0;

  // Calls `body(begin, end)` for consecutive ranges of `grain` (the last may be shorter) that
  // cover [0, count), perhaps on several threads, and returns when all are done. The caller takes
  // part, so this makes progress even when every other thread is busy.
  virtual void ParallelFor(size_t count, size_t grain,
                           absl::FunctionRef<void(size_t, size_t)> body);
};

// Does everything at once on the calling thread.
Executor& InlineExecutor();

}  // namespace gradpool
