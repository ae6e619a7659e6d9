#include "gradpool/mirror.h"

#include <algorithm>
#include <cstring>
#include <mutex>
#include <shared_mutex>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "base/status.h"
#include "client/default_rows.h"

namespace gradpool {
namespace {

// Rows of one form, in pages so that growth copies none.
class MirroredRows {
 public:
  MirroredRows(DType dtype, int64_t dim)
      : dtype_(dtype), dim_(dim), rows_in_page_(std::max<size_t>(kPageBytes / row_bytes(), 1)) {}

  DType dtype() const { return dtype_; }
  int64_t dim() const { return dim_; }
  size_t row_bytes() const { return dim_ * SizeOf(dtype_); }
  size_t size() const { return rows_.size(); }

  void Prefetch(int64_t id) const { rows_.prefetch(id); }
  const std::byte* Find(int64_t id) const {
    const auto found = rows_.find(id);
    return found == rows_.end() ? nullptr : found->second;
  }

  std::vector<int64_t> SortedIds() const {
    std::vector<int64_t> ids;
    ids.reserve(rows_.size());
    for (const auto& [id, row] : rows_) ids.push_back(id);
    std::ranges::sort(ids);
    return ids;
  }

  void Apply(const TableChanges& changes) {
    for (const int64_t id : changes.removed.size() > 0 ? changes.removed.values<int64_t>()
                                                       : std::span<const int64_t>()) {
      if (const auto gone = rows_.extract(id)) free_.push_back(gone.mapped());
    }
    if (rows_.empty()) rows_.reserve(changes.ids.size());
    const std::byte* values = changes.values.data();
    for (const int64_t id : changes.ids.values<int64_t>()) {
      std::byte*& row = rows_[id];
      if (row == nullptr) row = Allocate();
      std::memcpy(row, std::exchange(values, values + row_bytes()), row_bytes());
    }
  }

 private:
  static constexpr size_t kPageBytes = size_t{1} << 20;

  std::byte* Allocate() {
    if (free_.empty()) {
      Tensor& page = pages_.emplace_back(
          Tensor::Uninitialized(dtype_, {static_cast<int64_t>(rows_in_page_), dim_}));
      for (size_t i = rows_in_page_; i-- > 0;)
        free_.push_back(page.mutable_data() + i * row_bytes());
    }
    std::byte* row = free_.back();
    free_.pop_back();
    return row;
  }

  DType dtype_;
  int64_t dim_;
  size_t rows_in_page_;
  absl::flat_hash_map<int64_t, std::byte*> rows_;
  std::vector<Tensor> pages_;
  std::vector<std::byte*> free_;
};

absl::Status CheckChanges(const TableChanges& changes) {
  const Tensor& values = changes.values;
  if (changes.ids.dtype() == DType::kInt64 && values.rank() == 2 && values.shape()[1] > 0 &&
      values.shape()[0] == changes.ids.size() && !values.is_outline() &&
      !changes.ids.is_outline() &&
      (changes.removed.size() == 0 || changes.removed.dtype() == DType::kInt64) &&
      !changes.removed.is_outline())
    return absl::OkStatus();
  return InvalidArgument(
      "the changes have ids of %s and values of %s, and need a row for each int64 id",
      Describe(changes.ids), Describe(values));
}

}  // namespace

struct Mirror::State {
  // A shared_mutex lets readers in while a writer waits. So each passes this first, which a writer
  // holds.
  std::mutex turnstile;
  std::shared_mutex mu;
  std::optional<MirroredRows> rows;
  std::string cursor;
  int64_t step = 0;

  std::shared_lock<std::shared_mutex> Read() {
    const std::lock_guard in_turn(turnstile);
    return std::shared_lock(mu);
  }
};

Mirror::Mirror() : state_(std::make_unique<State>()) {}
Mirror::Mirror(Mirror&&) noexcept = default;
Mirror& Mirror::operator=(Mirror&&) noexcept = default;
Mirror::~Mirror() = default;

std::string Mirror::cursor() const {
  const auto lock = state_->Read();
  return state_->cursor;
}

int64_t Mirror::size() const {
  const auto lock = state_->Read();
  return state_->rows ? static_cast<int64_t>(state_->rows->size()) : 0;
}

absl::Status Mirror::Apply(const TableChanges& changes) {
  GP_RETURN_IF_ERROR(CheckChanges(changes));
  const DType dtype = changes.values.dtype();
  const int64_t dim = changes.values.shape()[1];
  // A whole table is built, and the old one freed, while lookups go on.
  std::optional<MirroredRows> other;
  if (changes.is_full) other.emplace(dtype, dim).Apply(changes);

  const std::scoped_lock in_turn(state_->turnstile);
  const std::unique_lock lock(state_->mu);
  std::optional<MirroredRows>& rows = state_->rows;
  if (changes.is_full) {
    rows.swap(other);
  } else if (changes.since != state_->cursor) {
    return InvalidArgument("the changes are not full, and not those since this mirror's cursor");
  } else if (rows && rows->dtype() == dtype && rows->dim() == dim) {
    rows->Apply(changes);
  } else {
    return InvalidArgument("the changes are not full, and are not of this mirror's table");
  }
  state_->cursor = changes.cursor;
  state_->step = changes.step;
  return absl::OkStatus();
}

std::optional<TableChanges> Mirror::Contents() const {
  const auto lock = state_->Read();
  const std::optional<MirroredRows>& table = state_->rows;
  if (!table) return std::nullopt;
  const std::vector<int64_t> ids = table->SortedIds();
  Tensor values = Tensor::Uninitialized(table->dtype(), {std::ssize(ids), table->dim()});
  std::byte* out = values.mutable_data();
  for (const int64_t id : ids) out = std::copy_n(table->Find(id), table->row_bytes(), out);
  return TableChanges{Tensor::Vector(ids), values,         Tensor::Vector(std::vector<int64_t>()),
                      /*is_full=*/true,    state_->cursor, state_->step};
}

absl::StatusOr<Mirror::Rows> Mirror::Lookup(const Tensor& ids,
                                            const std::optional<Tensor>& otherwise) const {
  if (ids.dtype() != DType::kInt64 || ids.is_outline())
    return InvalidArgument("the ids must be int64, not %s", Describe(ids));
  const auto lock = state_->Read();
  const std::optional<MirroredRows>& table = state_->rows;
  if (!table) return FailedPrecondition("the mirror has been given no changes yet");
  Shape shape = ids.shape();
  shape.push_back(table->dim());
  GP_RETURN_IF_ERROR(ByteSize(table->dtype(), shape).status());
  Rows result = {Tensor::Uninitialized(table->dtype(), shape),
                 Tensor::Uninitialized(DType::kBool, ids.shape()), state_->step};
  const std::span<const int64_t> wanted = ids.values<int64_t>();
  constexpr size_t kAhead = 8;
  for (size_t i = 0; i < wanted.size(); ++i) {
    if (i + kAhead < wanted.size()) table->Prefetch(wanted[i + kAhead]);
    const std::byte* row = table->Find(wanted[i]);
    result.found.mutable_values<bool>()[i] = row != nullptr;
    if (row != nullptr)
      std::memcpy(result.rows.mutable_data() + i * table->row_bytes(), row, table->row_bytes());
  }
  GP_RETURN_IF_ERROR(
      client::FillUnfound(result.found, otherwise.value_or(Tensor::Scalar(0.0)), result.rows));
  return result;
}

}  // namespace gradpool
