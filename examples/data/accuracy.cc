#include "examples/data/accuracy.h"

#include <algorithm>

#include "base/status.h"

namespace gradpool::examples {

int64_t CountCorrect(const Tensor& logits, const Tensor& labels) {
  GP_CHECK(logits.rank() == 2 && logits.shape()[0] == labels.size());
  const int64_t classes = logits.shape()[1];
  int64_t correct = 0;
  for (int64_t i = 0; i < labels.size(); ++i) {
    const auto row = logits.values<float>().subspan(i * classes, classes);
    correct += std::ranges::max_element(row) - row.begin() == labels.values<int32_t>()[i];
  }
  return correct;
}

double Accuracy(const Tensor& logits, const Tensor& labels) {
  return static_cast<double>(CountCorrect(logits, labels)) / static_cast<double>(labels.size());
}

}  // namespace gradpool::examples
