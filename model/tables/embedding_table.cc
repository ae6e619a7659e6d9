#include "model/tables/embedding_table.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/random.h"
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

// A deleted id is barred for one to two times this many steps.
constexpr int64_t kBarredSteps = 100;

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
      first_rule_(rule),
      deterministic_(deterministic),
      format_(options, rule),
      numbering_(RandomId()),
      budget_(budget),
      options_(options),
      rows_(format_.bytes, SizeOf(format_.dtype), budget),
      charge_(budget.StoreNothing()) {
  IndexForOptions();
}

void EmbeddingTable::set_options(const Table& options) {
  // The last checkpoint has counts or dates that may not hold from now on.
  if (options.admit_after != options_.admit_after || options.expire_after != options_.expire_after)
    baseline_ = {};
  options_ = options;
}

void EmbeddingTable::IndexForOptions() {
  if (options_.admit_after == 1) sightings_ = Sightings();
  rows_.IndexAges(options_.evict_after || options_.max_rows, options_.expire_after.has_value());
}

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

uint64_t EmbeddingTable::BytesOfRows(const Table& options, const Rule* rule, uint64_t rows) {
  constexpr uint64_t kBookkeeping = 36;  // A row's id and marks, and its share of the indexes.
  const uint64_t payload_bytes = rows * Format(options, rule).bytes;
  return payload_bytes + RecentLookups::BytesAt(payload_bytes) + rows * kBookkeeping;
}

void EmbeddingTable::SettleCharge() {
  constexpr size_t kBytesPerBarredId = 16;
  charge_.ForceResize(rows_.BytesAt(size()) + sightings_.byte_size() +
                      (barred_[0].size() + barred_[1].size()) * kBytesPerBarredId +
                      baseline_.deleted.size() * sizeof(int64_t));
  rows_.SettleSnapshots();
}

void EmbeddingTable::SetStep(int64_t step) {
  const TrackedRows::Moment now = rows_.now();
  rows_.set_now({static_cast<uint32_t>(now.step + (step - step_)), now.date});
  step_ = step;
}

void EmbeddingTable::SetDate(int64_t date) {
  rows_.set_now({rows_.now().step, static_cast<uint32_t>(date)});
}

void EmbeddingTable::JumpTo(int64_t step) {
  // The checkpoints have each row's last use as a step of the model's.
  if (std::exchange(step_, step) != step) baseline_ = {};
}

size_t EmbeddingTable::RowsInTask() const {
  return std::clamp<size_t>(Blocks::kTaskElements / options_.dim, 1, RowStore::kIdsInTask);
}

void EmbeddingTable::Admit(std::span<const int64_t> ids, std::span<const size_t> positions,
                           std::span<RowNumber> rows, Executor& executor) {
  const size_t first = size();
  rows_.InsertAll(ids, positions, rows);
  executor.ParallelFor(size() - first, RowsInTask(), [&](size_t begin, size_t end) {
    std::vector<int64_t> new_ids(end - begin);
    for (size_t i = begin; i < end; ++i) {
      new_ids[i - begin] = store().id(first + i);
      ResetSlots(first + i);
    }
    WriteInitialValues(options_, new_ids, format_.dtype,
                       [&](size_t i) { return store().payload(first + begin + i); });
  });
}

void EmbeddingTable::ResetSlots(RowNumber row) const {
  VisitWideType(format_.dtype, [&]<typename T>(T) {
    for (size_t i = 0; i < kMaxSlots; ++i) {
      const Field& slot = format_.slots[i];
      if (slot.count == 0) continue;
      std::fill_n(reinterpret_cast<T*>(store().payload(row) + slot.offset), slot.count,
                  static_cast<T>(first_rule_->slots[i].initial));
    }
  });
}

void EmbeddingTable::ReadWeights(const std::byte* payload, std::byte* out,
                                 const Copier& copier) const {
  if (format_.dtype == options_.dtype) {
    copier.Copy(out, payload, options_.dim * SizeOf(options_.dtype));
  } else {
    kernels::Store(std::span(reinterpret_cast<const float*>(payload), options_.dim), options_.dtype,
                   out);
  }
}

void EmbeddingTable::CountSightings(Plan& plan) const {
  std::vector<size_t> by_id = plan.absent;
  std::ranges::sort(by_id, {}, [&](size_t i) { return std::pair(plan.ids[i], i); });
  for (auto first = by_id.begin(), end = first; first != by_id.end(); first = end) {
    const int64_t id = plan.ids[*first];
    end = std::find_if(first, by_id.end(), [&](size_t i) { return plan.ids[i] != id; });
    const int64_t earlier = sightings_.CountOf(id);
    if (end - first >= options_.admit_after - earlier) {
      plan.admitted.insert(plan.admitted.end(), first, end);
    } else {
      plan.waiting.push_back({id, earlier + (end - first)});
    }
  }
}

EmbeddingTable::Plan EmbeddingTable::PlanLookup(std::span<const int64_t> ids, LookupRules rules,
                                                Tensor& out, Executor& executor) const {
  Plan plan;
  plan.ids.assign(ids.begin(), ids.end());
  plan.rules = rules;
  ReadPresent(plan, out, executor);
  for (size_t i = 0; i < ids.size(); ++i) {
    if (plan.rows[i] == kNoRow) plan.absent.push_back(i);
  }
  if (!rules.create) return plan;
  options_.admit_after == 1 ? void(plan.admitted = plan.absent) : CountSightings(plan);
  return plan;
}

absl::Status EmbeddingTable::ReserveFor(Plan& plan) const {
  if (plan.rules.has_room) return absl::OkStatus();
  // Repeated ids are worth finding only if the rows would not fit otherwise.
  absl::StatusOr<Charge> growth = Reserve(plan.admitted.size(), plan.waiting.size());
  if (!growth.ok()) {
    absl::flat_hash_set<int64_t, IdHash> distinct;
    for (const size_t i : plan.admitted) distinct.insert(plan.ids[i]);
    growth = Reserve(distinct.size(), plan.waiting.size());
  }
  GP_ASSIGN_OR_RETURN(plan.growth, std::move(growth));
  return absl::OkStatus();
}

void EmbeddingTable::ReadPresent(Plan& plan, Tensor& out, Executor& executor) const {
  const size_t out_bytes = options_.dim * SizeOf(options_.dtype);
  plan.rows.resize(plan.ids.size());
  // Even tasks, so that no thread is woken for a few rows.
  const size_t tasks = std::max<size_t>(plan.ids.size() / RowsInTask(), 1);
  executor.ParallelFor(plan.ids.size(), plan.ids.size() / tasks + 1, [&](size_t begin, size_t end) {
    const std::span<RowNumber> rows = std::span(plan.rows).subspan(begin);
    std::byte* const first = out.mutable_data() + begin * out_bytes;
    const Copier copier(plan.rules.past_caches);
    store().FindEach(
        std::span(plan.ids).subspan(begin, end - begin), rows, options_.dim * SizeOf(format_.dtype),
        [&](size_t i) { ReadWeights(store().payload(rows[i]), first + i * out_bytes, copier); });
  });
}

void EmbeddingTable::ReadAbsent(const Plan& plan, Tensor& out, Executor& executor) const {
  const size_t out_bytes = options_.dim * SizeOf(options_.dtype);
  executor.ParallelFor(plan.absent.size(), RowsInTask(), [&](size_t begin, size_t end) {
    std::vector<int64_t> unknown;
    std::vector<std::byte*> unknown_rows;
    for (const size_t i : std::span(plan.absent).subspan(begin, end - begin)) {
      std::byte* row = out.mutable_data() + i * out_bytes;
      if (plan.rows[i] != kNoRow) {
        ReadWeights(store().payload(plan.rows[i]), row);
      } else if (plan.rules.is_serving) {
        std::memset(row, 0, out_bytes);
      } else {
        unknown.push_back(plan.ids[i]);
        unknown_rows.push_back(row);
      }
    }
    WriteInitialValues(options_, unknown, options_.dtype,
                       [&](size_t i) { return unknown_rows[i]; });
  });
}

void EmbeddingTable::Lookup(Plan plan, int64_t step, Tensor& out, Executor& executor) {
  if (plan.rules.create) {
    SetStep(step);
    rows_.log().BeginEdition();
    for (const auto& [id, sightings] : plan.waiting) sightings_.Set(id, sightings);
    if (sightings_.size() > 0) {
      for (const size_t i : plan.admitted) sightings_.Forget(plan.ids[i]);
    }
    Admit(plan.ids, plan.admitted, plan.rows, executor);
    // In any other table, reading a row leaves nothing for a checkpoint to write.
    if (evicts()) rows_.Use(plan.rows);
  }
  ReadAbsent(plan, out, executor);
  if (!plan.rules.create) return;
  rows_.Remember(std::move(plan.ids), std::move(plan.rows));
  if (!deterministic_) EvictAboveMaxRows();
  plan.growth.Release();
  SettleCharge();
}

void EmbeddingTable::BeginUpdate(const RuleAtStep& rule, const Tensor* indices,
                                 Executor& executor) {
  rule_ = &rule;
  tally_ = rule.tally;
  SetStep(rule.global_step);
  rows_.log().BeginEdition();
  const auto ids = indices->values<int64_t>();
  updating_ = rows_.FindSorted(ids, executor);
  std::vector<size_t> absent;
  for (size_t i = 0; options_.admit_after == 1 && i < ids.size(); ++i) {
    if (updating_[i] == kNoRow && !IsBarred(ids[i])) absent.push_back(i);
  }
  Admit(ids, absent, updating_, executor);
  first_marks_ = rows_.BeginWrite(updating_);
}

void EmbeddingTable::Update(size_t begin, size_t count, const std::byte* gradient) {
  constexpr size_t kBatch = 32;
  const size_t dim = options_.dim;
  const size_t first = begin / dim;
  const size_t end = first + count / dim;
  const size_t rows_ahead = RowsAhead(format_.bytes);
  const size_t gradient_bytes = dim * SizeOf(format_.dtype);
  const std::array<Field, kMaxSlots> slots = format_.slots;
  const std::span<const RowNumber> rows = updating_;
  std::array<Elements, kBatch> batch;
  size_t batched = 0;
  for (size_t i = first; i < end; ++i, gradient += gradient_bytes) {
    if (rows[i] == kNoRow) continue;
    std::byte* row = store().payload(rows[i]);
    const RowNumber coming = rows[std::min(i + rows_ahead, rows.size() - 1)];
    const std::byte* coming_row = coming == kNoRow ? row : store().payload(coming);
    store().Prefetch(coming, 0);
    store().marks(rows[i]) = TrackedRows::MarksOf(first_marks_, i);
    Elements& elements = batch[batched++];
    elements.dtype = options_.dtype;
    elements.count = dim;
    elements.gradient = gradient;
    elements.old_weights = elements.weights = row;
    for (size_t slot = 0; slot < kMaxSlots; ++slot)
      elements.slots[slot] = slots[slot].count > 0 ? row + slots[slot].offset : nullptr;
    elements.starts_momentum = tally_.updates == 1;
    elements.ahead = reinterpret_cast<intptr_t>(coming_row) - reinterpret_cast<intptr_t>(row);
    if (batched == kBatch) UpdateElements(*rule_, {batch.data(), std::exchange(batched, 0)});
  }
  if (batched > 0) UpdateElements(*rule_, {batch.data(), batched});
}

void EmbeddingTable::EvictAboveMaxRows() {
  if (options_.max_rows) rows_.EraseOldestAbove(*options_.max_rows);
}

void EmbeddingTable::EndStep(int64_t step) {
  SetStep(step);
  rows_.log().BeginEdition();
  if (options_.evict_after) rows_.EraseUnusedAfterStep(rows_.now().step - *options_.evict_after);
  EvictAboveMaxRows();
  SetStep(step + 1);
  if (step_ % kBarredSteps == 0) barred_[1] = std::exchange(barred_[0], {});
  SettleCharge();
}

void EmbeddingTable::Tend() {
  IndexForOptions();
  rows_.log().BeginEdition();
  if (options_.expire_after) {
    // Dates are rounded down, so a row is dropped only once a whole second more has passed.
    const int64_t seconds =
        absl::ToInt64Seconds(absl::Ceil(*options_.expire_after, absl::Seconds(1)));
    rows_.EraseUnusedAfterDate(std::max<int64_t>(rows_.now().date - seconds - 1, 0));
  }
  KeepToMaxRows();
}

void EmbeddingTable::KeepToMaxRows() {
  if (!deterministic_) EvictAboveMaxRows();
  SettleCharge();
}

void EmbeddingTable::Delete(std::span<const int64_t> ids) {
  rows_.log().BeginEdition();
  rows_.Erase(ids);
  for (const int64_t id : ids) sightings_.Forget(id);
  barred_[0].insert(ids.begin(), ids.end());
  // An id with no row now may have one in a checkpoint's older files.
  if (baseline_.snapshot != 0)
    baseline_.deleted.insert(baseline_.deleted.end(), ids.begin(), ids.end());
  if (baseline_.deleted.size() > size()) baseline_ = {};
  SettleCharge();
}

EmbeddingTable::Unsaved EmbeddingTable::unsaved() const {
  return {rows_.log().edition(),
          {{{barred_[0].begin(), barred_[0].end()}, {barred_[1].begin(), barred_[1].end()}}}};
}

void EmbeddingTable::RestoreUnsaved(const Unsaved& unsaved) {
  rows_.log().StartAt(unsaved.edition);
  for (const size_t age : {0, 1})
    barred_[age].insert(unsaved.barred[age].begin(), unsaved.barred[age].end());
}

}  // namespace gradpool
