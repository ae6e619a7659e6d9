#include "accumulator/row_sum.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "base/status.h"
#include "tensor/blocks.h"
#include "tensor/kernels.h"
#include "tensor/prefetch.h"
#include "tensor/radix_sort.h"

namespace gradpool {
namespace {

// Below this, terms are cheaper to keep than to add early.
constexpr size_t kSmallestMerge = size_t{4} << 20;

size_t BytesOf(const RowSum::Rows& rows) {
  return rows.indices.byte_size() + rows.values.byte_size() + rows.counts.size() * sizeof(int64_t);
}

}  // namespace

absl::Status CheckRowPerIndex(const IndexedSlices& slices) {
  if (slices.indices.dtype() != DType::kInt64 || slices.indices.rank() != 1) {
    return InvalidArgument("the indices are %s, and must be int64 of rank 1",
                           Describe(slices.indices));
  }
  if (slices.values.rank() == 0 || slices.values.shape()[0] != slices.indices.size()) {
    return InvalidArgument("the values have shape %s, and need a row for each of the %d indices",
                           ToString(slices.values.shape()), slices.indices.size());
  }
  return absl::OkStatus();
}

absl::Status CheckIndices(const Tensor& indices, int64_t rows) {
  if (indices.is_outline()) return absl::OkStatus();
  for (const int64_t index : indices.values<int64_t>()) {
    if (index < 0) return InvalidArgument("index %d is negative", index);
    if (rows != kUnknownDim && index >= rows) {
      return InvalidArgument("index %d is out of range for %d rows", index, rows);
    }
  }
  return absl::OkStatus();
}

void RowSum::Add(IndexedSlices slices, double scale, bool lent) {
  terms_.push_back({{std::move(slices.indices), std::move(slices.values)}, scale, lent});
  // With the term's own size, so that empty ones cannot pile up either. Lent rows count too, since
  // the sum may come to need as much.
  bytes_ += sizeof(Term) + BytesOf(terms_.back().rows);
}

void RowSum::StartFrom(Rows sum) {
  GP_CHECK(empty());
  bytes_ = merged_bytes_ = BytesOf(sum);
  terms_.push_back({std::move(sum), 1});
  settled_terms_ = 1;
}

void RowSum::Settle(Executor& executor) {
  // A few lent terms wait for the step's one pass.
  constexpr size_t kMostLentTerms = 8;
  const bool can_wait = terms_.size() <= kMostLentTerms && std::ranges::all_of(terms_, &Term::lent);
  // Waiting until the size has doubled keeps the total work linear in the number of terms.
  if (!can_wait && bytes_ > std::max(2 * merged_bytes_, kSmallestMerge) && terms_.size() > 1) {
    StartFrom(Finish(executor));
  }
  for (; settled_terms_ < terms_.size(); ++settled_terms_) {
    Rows& rows = terms_[settled_terms_].rows;
    rows.indices = rows.indices.Clone();
    if (!terms_[settled_terms_].lent) rows.values = rows.values.Clone();
  }
}

RowSum::Rows RowSum::Finish(Executor& executor) {
  const DType dtype = WideType(terms_.front().rows.values.dtype());
  Shape shape = terms_.front().rows.values.shape();
  const SortedRows sorted(*this);
  const int64_t count = shape[0] = sorted.indices().size();
  Rows sum = {sorted.indices(), Tensor::Uninitialized(dtype, shape), std::vector<int64_t>(count)};
  const size_t row_bytes = sorted.row_size() * SizeOf(dtype);
  const size_t unit = std::max<size_t>(sorted.row_size(), 1);
  Blocks blocks;
  blocks.Add(0, count * unit, unit);
  blocks.Run(executor, [&](const Blocks::Block& block) {
    const size_t row = block.begin / unit;
    sorted.Read(row, block.end / unit, sum.values.mutable_data() + row * row_bytes,
                &sum.counts[row]);
  });
  return sum;
}

SortedRows::SortedRows(RowSum& sum) : terms_(std::exchange(sum, {}).terms_) {
  const Tensor& like = terms_.front().rows.values;
  for (int axis = 1; axis < like.rank(); ++axis) row_size_ *= like.shape()[axis];
  for (const RowSum::Term& term : terms_) {
    const Tensor& values = term.rows.values;
    sources_.push_back(
        {{values.data(), values.dtype(), term.scale}, row_size_ * SizeOf(values.dtype())});
  }

  if (terms_.size() == 1) {
    indices_ = terms_.front().rows.indices.Clone();
    const auto indices = indices_.values<int64_t>();
    if (std::ranges::adjacent_find(indices, std::greater_equal()) == indices.end()) return;
  }

  size_t total = 0;
  for (const RowSum::Term& term : terms_) total += term.rows.indices.size();
  mentions_.resize(total);
  auto next = mentions_.begin();
  for (size_t term = 0; term < terms_.size(); ++term) {
    const auto indices = terms_[term].rows.indices.values<int64_t>();
    for (size_t row = 0; row < indices.size(); ++row) *next++ = {indices[row], term, row};
  }
  SortByIndex(std::span(mentions_));

  // With no branch, for which indices repeat cannot be predicted.
  starts_.resize(total + 1);
  size_t count = std::min<size_t>(total, 1);
  for (size_t i = 1; i < total; ++i) {
    starts_[count] = i;
    count += mentions_[i].index != mentions_[i - 1].index ? 1 : 0;
  }
  starts_[count] = total;
  indices_ = Tensor::Uninitialized(DType::kInt64, {static_cast<int64_t>(count)});
  const auto indices = indices_.mutable_values<int64_t>();
  for (size_t row = 0; row < count; ++row) indices[row] = mentions_[starts_[row]].index;
}

std::optional<kernels::Term> SortedRows::LoneTerm() const {
  if (!starts_.empty()) return std::nullopt;
  return sources_.front();
}

template <typename T>
int64_t SortedRows::AddUp(std::span<const Mention> mentions, std::span<T> out,
                          std::vector<T>& scratch) const {
  int64_t count = 0;
  for (size_t i = 0; i < mentions.size();) {
    const Mention first = mentions[i];
    const RowSum::Term& term = terms_[first.term];
    DType dtype = term.rows.values.dtype();
    const auto repeats = [&] { return i < mentions.size() && mentions[i].term == first.term; };
    const std::byte* row = ValuesOf(mentions[i++]);
    // A term's own repeats are summed first.
    if (repeats()) {
      scratch.resize(out.size());
      const std::span<T> repeated(scratch);
      kernels::Load(dtype, row, T{1}, repeated);
      while (repeats()) kernels::Accumulate(dtype, ValuesOf(mentions[i++]), T{1}, repeated);
      row = std::as_bytes(repeated).data();
      dtype = DTypeOf<T>();
    }
    if (count == 0) {
      kernels::Load(dtype, row, static_cast<T>(term.scale), out);
    } else {
      kernels::Accumulate(dtype, row, static_cast<T>(term.scale), out);
    }
    count += term.rows.counts.empty() ? 1 : term.rows.counts[first.row];
  }
  return count;
}

void SortedRows::Read(size_t begin, size_t end, std::byte* out, int64_t* counts) const {
  constexpr size_t kMentionsAhead = 16;
  const DType dtype = terms_.front().rows.values.dtype();
  const size_t fetched_bytes = std::clamp<size_t>(row_size_ * SizeOf(dtype), 1, kPrefetchBytes / 2);
  VisitWideType(dtype, [&]<typename T>(T) {
    if (const std::optional<kernels::Term> lone = LoneTerm()) {
      kernels::Sum({&*lone, 1}, begin * row_size_,
                   std::span(reinterpret_cast<T*>(out), (end - begin) * row_size_));
      const std::vector<int64_t>& earlier = terms_.front().rows.counts;
      for (size_t row = begin; counts != nullptr && row < end; ++row)
        counts[row - begin] = earlier.empty() ? 1 : earlier[row];
      return;
    }
    std::vector<T> scratch;
    for (size_t row = begin; row < end; ++row) {
      const size_t first = starts_[row];
      const size_t last = starts_[row + 1];
      for (size_t i = first + kMentionsAhead; i < std::min(last + kMentionsAhead, mentions_.size());
           ++i) {
        PrefetchBytes(ValuesOf(mentions_[i]), fetched_bytes);
      }
      const std::span<T> sum(reinterpret_cast<T*>(out) + (row - begin) * row_size_, row_size_);
      // Most rows have one mention, and a call of a kernel would take longer than its work.
      if (const Source& source = sources_[mentions_[first].term];
          last == first + 1 && counts == nullptr && source.dtype == DTypeOf<T>()) {
        const auto* values = reinterpret_cast<const T*>(ValuesOf(mentions_[first]));
        std::transform(values, values + row_size_, sum.begin(),
                       [scale = static_cast<T>(source.scale)](T value) { return value * scale; });
        continue;
      }
      const int64_t count = AddUp(std::span(mentions_).subspan(first, last - first), sum, scratch);
      if (counts != nullptr) counts[row - begin] = count;
    }
  });
}

}  // namespace gradpool
