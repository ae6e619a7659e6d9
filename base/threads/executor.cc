#include "base/threads/executor.h"

#include <algorithm>

namespace gradpool {

void Executor::ParallelFor(size_t count, size_t grain,
                           absl::FunctionRef<void(size_t, size_t)> body) {
  for (size_t begin = 0; begin < count; begin += grain) body(begin, std::min(count, begin + grain));
}

Executor& InlineExecutor() {
  struct Inline final : Executor {
    void Post(std::function<void()> task) override { task(); }
  };
  static auto* const executor = new Inline;
  return *executor;
}

}  // namespace gradpool
