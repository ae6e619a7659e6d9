#include "accumulator/dense_sum.h"

#include <algorithm>

namespace gradpool {

bool DenseSum::IsExclusive() const { return std::ranges::all_of(tensors_, &Tensor::IsExclusive); }

bool DenseSum::CanFoldInPlace() const {
  return first().dtype() == WideType(first().dtype()) && first().IsExclusive();
}

void DenseSum::BeginFold(bool in_place) {
  if (!in_place) folded_ = Tensor::Uninitialized(WideType(first().dtype()), first().shape());
}

void DenseSum::FoldRange(size_t begin, size_t end) {
  Tensor& out = folded_ ? *folded_ : tensors_.front();
  VisitWideType(out.dtype(), [&]<typename T>(T) {
    kernels::Sum(terms_, begin, out.mutable_values<T>().subspan(begin, end - begin));
  });
}

void DenseSum::EndFold() {
  if (folded_) tensors_.front() = *std::exchange(folded_, std::nullopt);
  while (tensors_.size() > 1) tensors_.pop_back();
  terms_.resize(1);
  terms_.front() = {first().data(), first().dtype(), 1};
}

}  // namespace gradpool
