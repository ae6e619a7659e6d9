#include "accumulator/row_sum.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <utility>

#include "base/status.h"
#include "tensor/blocks.h"
#include "tensor/kernels.h"

namespace gradpool {
namespace {

// Below this, terms are cheaper to keep than to add early.
constexpr size_t kSmallestMerge = size_t{4} << 20;

size_t BytesOf(const RowSum::Rows& rows) {
  return rows.indices.byte_size() + rows.values.byte_size() + rows.counts.size() * sizeof(int64_t);
}

// A stable radix sort by `index`, which skips the bytes that all indices share.
template <typename Item>
void SortByIndex(std::vector<Item>& items) {
  constexpr size_t kFewItems = 64;
  if (std::ranges::is_sorted(items, {}, &Item::index)) return;
  if (items.size() <= kFewItems) {
    for (auto item = items.begin(); item != items.end(); ++item) {
      const auto place =
          std::ranges::upper_bound(items.begin(), item, item->index, {}, &Item::index);
      std::rotate(place, item, item + 1);
    }
    return;
  }

  const auto key = [](const Item& item) { return static_cast<uint64_t>(item.index ^ INT64_MIN); };
  uint64_t varying = 0;
  for (const Item& item : items) varying |= key(item) ^ key(items.front());
  std::vector<Item> sorted(items.size());
  for (int shift = 0; shift < 64; shift += 8) {
    if ((varying >> shift & 0xFF) == 0) continue;
    std::array<size_t, 256> next = {};
    for (const Item& item : items) ++next[key(item) >> shift & 0xFF];
    std::exclusive_scan(next.begin(), next.end(), next.begin(), size_t{0});
    for (const Item& item : items) sorted[next[key(item) >> shift & 0xFF]++] = item;
    items.swap(sorted);
  }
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

// One row of one term.
struct RowSum::Mention {
  int64_t index;
  uint64_t term : 24;
  uint64_t row : 40;
};

void RowSum::Add(IndexedSlices slices, double scale) {
  terms_.push_back({{std::move(slices.indices), std::move(slices.values)}, scale});
  // With the term's own size, so that empty ones cannot pile up either.
  bytes_ += sizeof(Term) + BytesOf(terms_.back().rows);
}

void RowSum::StartFrom(Rows sum) {
  GP_CHECK(empty());
  bytes_ = merged_bytes_ = BytesOf(sum);
  terms_.push_back({std::move(sum), 1});
  settled_terms_ = 1;
}

void RowSum::Settle(Executor& executor) {
  // Waiting until the size has doubled keeps the total work linear in the number of terms.
  if (bytes_ > std::max(2 * merged_bytes_, kSmallestMerge) && terms_.size() > 1) {
    StartFrom(Finish(executor));
  }
  for (; settled_terms_ < terms_.size(); ++settled_terms_) {
    Rows& rows = terms_[settled_terms_].rows;
    rows.indices = rows.indices.Clone();
    rows.values = rows.values.Clone();
  }
}

std::vector<RowSum::Mention> RowSum::SortedMentions() const {
  size_t count = 0;
  for (const Term& term : terms_) count += term.rows.indices.size();
  std::vector<Mention> mentions;
  mentions.reserve(count);
  for (size_t term = 0; term < terms_.size(); ++term) {
    const auto indices = terms_[term].rows.indices.values<int64_t>();
    for (size_t row = 0; row < indices.size(); ++row) mentions.push_back({indices[row], term, row});
  }
  SortByIndex(mentions);
  return mentions;
}

template <typename T>
int64_t RowSum::AddUp(std::span<const Mention> mentions, std::span<T> out,
                      std::vector<T>& scratch) const {
  int64_t count = 0;
  for (size_t i = 0; i < mentions.size();) {
    const Mention first = mentions[i];
    const Term& term = terms_[first.term];
    DType dtype = term.rows.values.dtype();
    const auto address = [&](const Mention& mention) {
      return term.rows.values.data() + size_t{mention.row} * out.size() * SizeOf(dtype);
    };
    const auto repeats = [&] { return i < mentions.size() && mentions[i].term == first.term; };
    const std::byte* row = address(mentions[i++]);
    // A term's own repeats are summed first.
    if (repeats()) {
      scratch.resize(out.size());
      const std::span<T> repeated(scratch);
      kernels::Load(dtype, row, T{1}, repeated);
      while (repeats()) kernels::Accumulate(dtype, address(mentions[i++]), T{1}, repeated);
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

RowSum::Rows RowSum::Finish(Executor& executor) {
  const std::vector<Mention> mentions = SortedMentions();
  std::vector<size_t> starts;
  starts.reserve(mentions.size() + 1);
  for (size_t i = 0; i < mentions.size(); ++i) {
    if (i == 0 || mentions[i].index != mentions[i - 1].index) starts.push_back(i);
  }
  const auto count = static_cast<int64_t>(starts.size());
  starts.push_back(mentions.size());

  const Tensor& like = terms_.front().rows.values;
  Shape shape = like.shape();
  shape[0] = count;
  Rows sum = {Tensor::Uninitialized(DType::kInt64, {count}),
              Tensor::Uninitialized(WideType(like.dtype()), shape), std::vector<int64_t>(count)};
  const size_t row_size = count == 0 ? 0 : sum.values.size() / count;
  const size_t unit = std::max<size_t>(row_size, 1);
  Blocks blocks;
  blocks.Add(0, count * unit, unit);
  VisitWideType(like.dtype(), [&]<typename T>(T) {
    blocks.Run(executor, [&](const Blocks::Block& block) {
      std::vector<T> scratch;
      for (size_t row = block.begin / unit, end = block.end / unit; row < end; ++row) {
        const auto named = std::span(mentions).subspan(starts[row], starts[row + 1] - starts[row]);
        sum.indices.mutable_values<int64_t>()[row] = named.front().index;
        const auto out = sum.values.mutable_values<T>().subspan(row * row_size, row_size);
        sum.counts[row] = AddUp(named, out, scratch);
      }
    });
  });
  *this = {};
  return sum;
}

}  // namespace gradpool
