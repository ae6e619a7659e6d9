#include "accumulator/dense_sum.h"

#include <algorithm>

#include "tensor/blocks.h"

namespace gradpool {

bool DenseSum::CanFoldInPlace() const {
  return first().dtype() == WideType(first().dtype()) && first().IsExclusive();
}

void DenseSum::BeginFold(bool in_place) {
  folded_ = in_place ? first() : Tensor::Uninitialized(WideType(first().dtype()), first().shape());
}

void DenseSum::FoldRange(size_t begin, size_t end) {
  VisitWideType(folded_.dtype(), [&]<typename T>(T) {
    for (size_t at = begin; at < end; at += kCacheElements) {
      Read(at, folded_.mutable_values<T>().subspan(at, std::min(kCacheElements, end - at)));
    }
  });
}

void DenseSum::EndFold() {
  terms_.clear();
  Add(std::exchange(folded_, {}), 1);
}

}  // namespace gradpool
