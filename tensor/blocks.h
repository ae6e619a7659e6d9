// Work on many tensors, cut up for all cores.
#pragma once

#include <cstddef>

#include "absl/container/inlined_vector.h"
#include "absl/functional/function_ref.h"
#include "base/threads/executor.h"

namespace gradpool {

// How many elements a loop should finish with before it goes on, so that several passes over them
// stay in the first-level cache, and the hardware keeps fetching ahead in all the arrays at once.
inline constexpr size_t kCacheElements = 512;

// Cuts large arrays into blocks and gathers small ones into tasks, so that the cost of a job
// depends on its bytes and not on how many arrays hold them. The cuts depend on the sizes alone,
// never on the number of threads.
class Blocks {
 public:
  // Elements [begin, end) of the array that the caller knows as `item`.
  struct Block {
    size_t item, begin, end;
  };

  // Enough arithmetic to be worth waking a thread for.
  static constexpr size_t kTaskElements = size_t{64} << 10;

  explicit Blocks(size_t task_elements = kTaskElements) : task_elements_(task_elements) {}

  // Adds an array of `size` elements, to be cut only at multiples of `unit`.
  void Add(size_t item, size_t size, size_t unit = 1);

  // Calls `body` once for each block, perhaps on several threads.
  void Run(Executor& executor, absl::FunctionRef<void(const Block&)> body) const;
  // The same, and adds up the results in an order that is always the same.
  double Sum(Executor& executor, absl::FunctionRef<double(const Block&)> body) const;

 private:
  size_t task_elements_;
  absl::InlinedVector<Block, 8> blocks_;
  absl::InlinedVector<size_t, 8> task_ends_;  // Positions in `blocks_`.
  size_t last_task_size_ = 0;
};

}  // namespace gradpool
