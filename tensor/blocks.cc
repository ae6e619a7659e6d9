#include "tensor/blocks.h"

#include <algorithm>
#include <numeric>

namespace gradpool {

void Blocks::Add(size_t item, size_t size, size_t unit) {
  if (size == 0) return;
  const size_t stride = std::max(unit, task_elements_ / unit * unit);
  for (size_t begin = 0; begin < size; begin += stride) {
    const size_t count = std::min(stride, size - begin);
    if (task_ends_.empty() || last_task_size_ + count > task_elements_) {
      task_ends_.emplace_back();
      last_task_size_ = 0;
    }
    blocks_.push_back({item, begin, begin + count});
    task_ends_.back() = blocks_.size();
    last_task_size_ += count;
  }
}

void Blocks::Run(Executor& executor, absl::FunctionRef<void(const Block&)> body) const {
  Sum(executor, [&](const Block& block) {
    body(block);
    return 0.0;
  });
}

double Blocks::Sum(Executor& executor, absl::FunctionRef<double(const Block&)> body) const {
  absl::InlinedVector<double, 8> sums(task_ends_.size());
  executor.ParallelFor(sums.size(), 1, [&](size_t task, size_t /*end*/) {
    double sum = 0;
    for (size_t i = task == 0 ? 0 : task_ends_[task - 1]; i < task_ends_[task]; ++i) {
      sum += body(blocks_[i]);
    }
    sums[task] = sum;
  });
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

}  // namespace gradpool
