#include "model/tables/embedding_table.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/status.h"
#include "base/text/text.h"
#include "model/optimizers/update.h"
#include "model/tables/initial_values.h"
#include "tensor/blocks.h"
#include "tensor/kernels.h"

namespace gradpool {
namespace {

// How far ahead a loop over scattered rows fetches, if it uses so many bytes of each.
size_t RowsAhead(size_t bytes) { return std::clamp<size_t>(3 * kPrefetchBytes / 2 / bytes, 1, 16); }

}  // namespace

EmbeddingTable::Format::Format(const Table& options, const Rule* rule)
    : dtype(rule != nullptr ? WideType(options.dtype) : options.dtype),
      bytes(options.dim * SizeOf(dtype)) {
  for (size_t i = 0; rule != nullptr && i < kMaxSlots; ++i) {
    if (rule->slots[i].name == nullptr) continue;
    slots[i] = {bytes, rule->rowwise ? 1 : static_cast<size_t>(options.dim)};
    bytes += slots[i].count * SizeOf(dtype);
  }
}

EmbeddingTable::EmbeddingTable(const std::string& name, const Table& options, const Rule* rule,
                               bool deterministic, MemoryBudget& budget)
    : description_("table " + Quote(name)),
      options_(options),
      first_rule_(rule),
      deterministic_(deterministic),
      format_(options, rule),
      budget_(budget),
      rows_(format_.bytes, SizeOf(format_.dtype), options.evict_after || options.max_rows),
      charge_(budget.StoreNothing()) {}

absl::StatusOr<Charge> EmbeddingTable::Reserve(size_t rows, size_t counters) const {
  if (rows == 0 && counters == 0) return Charge();
  if (rows > RowStore::kMaxRows - size()) {
    return Failure(absl::StatusCode::kResourceExhausted,
                   "%s has %d rows and needs %d more, but one server holds at most %d",
                   description_, size(), rows, RowStore::kMaxRows);
  }
  const uint64_t bytes = rows_.BytesAt(size() + rows) + sightings_.BytesAfter(counters);
  if (bytes <= charge_.bytes()) return Charge();
  return budget_.Store(bytes - charge_.bytes(), 0, "the growth of " + description_);
}

uint64_t EmbeddingTable::MostGrowth(const Table& options, const Rule* rule, uint64_t ids) {
  constexpr uint64_t kBookkeeping = 32;  // A row's id, and its share of the index and the lists.
  return options.admit_after > 1 ? 0 : ids * (Format(options, rule).bytes + kBookkeeping);
}

void EmbeddingTable::SettleCharge() {
  charge_.ForceResize((size() == 0 ? 0 : rows_.BytesAt(size())) + sightings_.byte_size());
  for (auto& [whom, snapshot] : snapshots_) snapshot.rows.SettleCharge();
}

void EmbeddingTable::Touch(std::span<const RowNumber> rows) {
  if (snapshots_.empty()) return rows_.Touch(rows, step_);
  for (const RowNumber& row : rows) {
    for (auto& [whom, snapshot] : snapshots_) snapshot.rows.CopyIfDue(row);
    rows_.Touch({&row, 1}, step_);
  }
}

void EmbeddingTable::EraseOldest() {
  const RowNumber row = rows_.oldest();
  for (auto& [whom, snapshot] : snapshots_) snapshot.rows.CopyIfDue(row);
  rows_.EraseOldest();
  for (auto& [whom, snapshot] : snapshots_) snapshot.rows.NoteMove(size(), row);
}

RowNumber EmbeddingTable::Admit(int64_t id) {
  if (options_.admit_after > 1) sightings_.Forget(id);
  return rows_.Insert(id, step_);
}

RowNumber EmbeddingTable::AdmitWithInitialValues(int64_t id) {
  const RowNumber row = Admit(id);
  WriteInitialValues(options_, id, format_.dtype, rows_.payload(row));
  ResetSlots(row);
  return row;
}

void EmbeddingTable::ResetSlots(RowNumber row) {
  VisitWideType(format_.dtype, [&]<typename T>(T) {
    for (size_t i = 0; i < kMaxSlots; ++i) {
      const Field& slot = format_.slots[i];
      if (slot.count == 0) continue;
      std::fill_n(reinterpret_cast<T*>(rows_.payload(row) + slot.offset), slot.count,
                  static_cast<T>(first_rule_->slots[i].initial));
    }
  });
}

void EmbeddingTable::ReadWeights(const std::byte* payload, std::byte* out) const {
  if (format_.dtype == options_.dtype) {
    std::memcpy(out, payload, options_.dim * SizeOf(options_.dtype));
  } else {
    kernels::Store(std::span(reinterpret_cast<const float*>(payload), options_.dim), options_.dtype,
                   out);
  }
}

absl::StatusOr<EmbeddingTable::Plan> EmbeddingTable::PlanLookup(std::span<const int64_t> ids,
                                                                bool create,
                                                                Executor& executor) const {
  Plan plan;
  plan.ids.assign(ids.begin(), ids.end());
  plan.create = create;
  plan.rows = rows_.FindAll(plan.ids, executor);
  if (!create) return plan;

  std::vector<int64_t> missing;
  for (size_t i = 0; i < ids.size(); ++i) {
    if (plan.rows[i] == kNoRow) missing.push_back(plan.ids[i]);
  }
  std::ranges::sort(missing);
  size_t admitted = 0;
  for (const int64_t id : missing) {
    if (plan.unknown.empty() || plan.unknown.back().id != id) {
      plan.unknown.push_back({id, std::min(sightings_.CountOf(id), options_.admit_after - 1)});
    }
    int64_t& sightings = plan.unknown.back().sightings;
    if (sightings == options_.admit_after) continue;
    if (++sightings == options_.admit_after) ++admitted;
  }
  GP_ASSIGN_OR_RETURN(plan.growth, Reserve(admitted, plan.unknown.size() - admitted));
  return plan;
}

void EmbeddingTable::Lookup(Plan plan, int64_t step, Tensor& out, Executor& executor) {
  if (plan.create) {
    step_ = step;
    for (const auto& [id, sightings] : plan.unknown) {
      if (sightings == options_.admit_after) {
        AdmitWithInitialValues(id);
      } else {
        sightings_.Set(id, sightings);
      }
    }
    for (size_t i = 0; !plan.unknown.empty() && i < plan.ids.size(); ++i) {
      if (plan.rows[i] == kNoRow) plan.rows[i] = rows_.Find(plan.ids[i]);
    }
    if (rows_.ordered()) Touch(plan.rows);
  }

  const size_t dim = options_.dim;
  Blocks blocks;
  blocks.Add(0, out.size(), dim);
  blocks.Run(executor, [&](const Blocks::Block& block) {
    const size_t bytes = dim * SizeOf(format_.dtype);
    const size_t rows_ahead = RowsAhead(bytes);
    for (size_t i = block.begin / dim, end = block.end / dim; i < end; ++i) {
      if (i + rows_ahead < end) rows_.Prefetch(plan.rows[i + rows_ahead], bytes);
      std::byte* row = out.mutable_data() + i * dim * SizeOf(options_.dtype);
      if (plan.rows[i] == kNoRow) {
        WriteInitialValues(options_, plan.ids[i], options_.dtype, row);
      } else {
        ReadWeights(rows_.payload(plan.rows[i]), row);
      }
    }
  });
  if (!deterministic_) EvictAboveMaxRows();
  plan.growth.Release();
  SettleCharge();
}

void EmbeddingTable::BeginUpdate(const RuleAtStep& rule, const Tensor* indices,
                                 Executor& executor) {
  rule_ = &rule;
  tally_ = rule.tally;
  step_ = rule.global_step;
  const auto ids = indices->values<int64_t>();
  updating_ = rows_.FindAll(ids, executor);
  for (size_t i = 0; options_.admit_after == 1 && i < ids.size(); ++i) {
    if (updating_[i] != kNoRow || size() == RowStore::kMaxRows) continue;
    updating_[i] = AdmitWithInitialValues(ids[i]);
  }
  Touch(updating_);
}

void EmbeddingTable::Update(size_t begin, size_t count, const std::byte* gradient) {
  constexpr size_t kBatch = 32;
  const size_t dim = options_.dim;
  const size_t first = begin / dim;
  const size_t end = first + count / dim;
  const size_t rows_ahead = RowsAhead(format_.bytes);
  std::array<Elements, kBatch> batch;
  size_t batched = 0;
  for (size_t i = first; i < end; ++i) {
    if (updating_[i] == kNoRow) continue;
    std::byte* row = rows_.payload(updating_[i]);
    const RowNumber coming = updating_[std::min(i + rows_ahead, updating_.size() - 1)];
    const std::byte* coming_row = coming == kNoRow ? row : rows_.payload(coming);
    Elements& elements = batch[batched++] = {
        .dtype = options_.dtype,
        .count = dim,
        .gradient = gradient + (i - first) * dim * SizeOf(format_.dtype),
        .old_weights = row,
        .weights = row,
        .starts_momentum = tally_.updates == 1,
        .ahead = reinterpret_cast<intptr_t>(coming_row) - reinterpret_cast<intptr_t>(row)};
    for (size_t slot = 0; slot < kMaxSlots; ++slot) {
      if (format_.slots[slot].count > 0) elements.slots[slot] = row + format_.slots[slot].offset;
    }
    if (batched == kBatch) UpdateElements(*rule_, {batch.data(), std::exchange(batched, 0)});
  }
  if (batched > 0) UpdateElements(*rule_, {batch.data(), batched});
}

void EmbeddingTable::EvictAboveMaxRows() {
  while (options_.max_rows && std::cmp_greater(size(), *options_.max_rows)) EraseOldest();
}

void EmbeddingTable::EndStep(int64_t step) {
  step_ = step;
  EvictAboveMaxRows();
  while (options_.evict_after && size() > 0 && IdleSteps(rows_.oldest()) >= *options_.evict_after) {
    EraseOldest();
  }
  SettleCharge();
}

void EmbeddingTable::JumpTo(int64_t step) {
  step_ = step;
  for (auto& [whom, snapshot] : snapshots_) snapshot.rows.KeepLastUses();
  for (RowNumber row = 0; rows_.ordered() && row < size(); ++row) rows_.set_last_used(row, step);
}

}  // namespace gradpool
