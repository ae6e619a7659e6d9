#include "server/failover/packing.h"

#define CEREAL_FUTURE_EXPERIMENTAL  // For UserDataAdapter.
#include <cereal/archives/adapters.hpp>
#include <cereal/archives/binary.hpp>
#include <cereal/types/array.hpp>
#include <cereal/types/deque.hpp>
#include <cereal/types/map.hpp>
#include <cereal/types/optional.hpp>
#include <cereal/types/set.hpp>
#include <cereal/types/string.hpp>
#include <cereal/types/utility.hpp>
#include <cereal/types/variant.hpp>
#include <cereal/types/vector.hpp>
#include <sstream>
#include <stdexcept>

#include "base/members.h"
#include "base/retry.h"

// cereal finds these functions by their names, in its own namespace.
// NOLINTBEGIN(readability-identifier-naming)
namespace cereal {

using namespace gradpool;  // NOLINT(google-build-using-namespace)
namespace letter = failover::letter;
using Writer = BinaryOutputArchive;
using Reader = BinaryInputArchive;

absl::Duration Tick() { return absl::Nanoseconds(0.25); }

// Exactly, or a standby could find a lease to end one record later than its primary did.
void save(Writer& archive, const absl::Duration& duration) {
  absl::Duration rest;
  const int64_t seconds = absl::IDivDuration(duration, absl::Seconds(1), &rest);
  archive(seconds, rest / Tick());
}

void load(Reader& archive, absl::Duration& duration) {
  int64_t seconds = 0;
  int64_t ticks = 0;
  archive(seconds, ticks);
  duration = absl::Seconds(seconds) + ticks * Tick();
  if (seconds == INT64_MAX) duration = absl::InfiniteDuration();
  if (seconds == INT64_MIN) duration = -absl::InfiniteDuration();
}

void save(Writer& archive, const absl::Time& time) { archive(time - absl::UnixEpoch()); }

void load(Reader& archive, absl::Time& time) {
  absl::Duration since;
  archive(since);
  time = absl::UnixEpoch() + since;
}

void save(Writer& archive, const absl::Status& status) {
  archive(status.code(), std::string(status.message()), IsRetryable(status));
}

void load(Reader& archive, absl::Status& status) {
  absl::StatusCode code{};
  std::string message;
  bool is_retryable = false;
  archive(code, message, is_retryable);
  status = is_retryable ? Retryable({code, message}) : absl::Status(code, message);
}

template <typename T>
void save(Writer& archive, const absl::StatusOr<T>& result) {
  archive(result.status());
  if (result.ok()) archive(*result);
}

template <typename T>
void load(Reader& archive, absl::StatusOr<T>& result) {
  absl::Status status;
  archive(status);
  status.ok() ? void(archive(result.emplace())) : void(result = status);
}

void save(Writer& archive, const Shape& shape) {
  archive(std::vector<int64_t>(shape.begin(), shape.end()));
}

void load(Reader& archive, Shape& shape) {
  std::vector<int64_t> dims;
  archive(dims);
  shape.assign(dims.begin(), dims.end());
}

void save(Writer& archive, const PartialShape& shape) {
  archive(shape.has_rank() ? std::optional(shape.dims()) : std::nullopt);
}

void load(Reader& archive, PartialShape& shape) {
  std::optional<Shape> dims;
  archive(dims);
  shape = dims ? PartialShape(*dims) : PartialShape();
}

void save(Writer& archive, const Tensor& tensor) {
  v1::Tensor message;
  tensor.is_outline() ? wire::EncodeOutline(tensor, message)
                      : get_user_data<wire::PayloadWriter>(archive).Put(tensor, message);
  archive(tensor.is_outline(), message.SerializeAsString());
}

void load(Reader& archive, Tensor& tensor) {
  bool is_outline = false;
  std::string bytes;
  archive(is_outline, bytes);
  v1::Tensor message;
  if (!message.ParseFromString(bytes)) throw Exception("a tensor is malformed");
  absl::StatusOr<Tensor> read = is_outline
                                    ? wire::DecodeOutline(message)
                                    : get_user_data<wire::PayloadReader>(archive).Get(message);
  if (!read.ok()) throw Exception(std::string(read.status().message()));
  tensor = *std::move(read);
}

template <typename Archive>
void serialize(Archive& archive, StepGradient& gradient) {
  archive(static_cast<StepSummary&>(gradient), gradient.step, gradient.gradients);
}

// As GP_MEMBERS. A struct with no members needs none.
#define GP_STRUCT(Type, ...)                      \
  template <typename Archive>                     \
  void serialize(Archive& archive, Type& whole) { \
    auto& [__VA_ARGS__] = whole;                  \
    ArchiveMembers(archive, __VA_ARGS__);         \
  }

template <typename Archive, typename Empty>
  requires(std::is_empty_v<Empty> && !std::is_same_v<Empty, std::monostate>)
void serialize(Archive& /*archive*/, Empty& /*whole*/) {}

// The public types
GP_STRUCT(Schedule, warmup_steps, decay, decay_steps, factor)
GP_STRUCT(Optimizer, kind, hyperparameters, schedule)
GP_STRUCT(Table, dim, dtype, optimizer, init, init_scale, seed, admit_after, evict_after, max_rows,
          expire_after)
GP_STRUCT(Group, variables, hyperparameters)
GP_STRUCT(Form, dtype, shape)
GP_STRUCT(ExportedKey, variable, form)
GP_STRUCT(Settings, quorum, backups, min_quorum, start_quorum, deadline, grace, max_staleness,
          staleness_discount, repeat_pushes, lease, max_idle, max_norm, start_wait, target_weight)
GP_STRUCT(ModelSpec, variables, tables, optimizer, groups, buffers, reduction, deterministic,
          settings, exports)
GP_STRUCT(AccumulatorSpec, dtype, shape, reduction)
GP_STRUCT(IndexedSlices, indices, values, dense_shape)
GP_STRUCT(StepSummary, count, weight, grad_norm, metrics)
GP_STRUCT(Extra, form, kind, data)
GP_STRUCT(Bookmark, incarnation, step, revision)
GP_STRUCT(TableRows, ids, values, state)
GP_STRUCT(ModelState, step, variables, optimizer_state, tables, hyperparameters, data, claims,
          extras)
GP_STRUCT(PartClaim, part, unfinished)
GP_STRUCT(Dataset, size, batch_size, shuffle, seed, drop_last, is_stream)
GP_STRUCT(Interval, begin, end)
GP_STRUCT(Span, epoch, begin, end)
GP_STRUCT(DataState, dataset, epochs, lacking, finished_at)
GP_STRUCT(BatchRequest, dataset, epoch, epochs, trained, kept, queued, absent, wanted, only_trained)
GP_STRUCT(BatchGrant, queued, epochs, is_last)

// Accumulators
GP_STRUCT(CallId, lane, sequence, attempt, silence, is_remembered)
GP_STRUCT(Stamp, incarnation, local_step)
GP_STRUCT(Admission, accepted, step, incarnation)
GP_STRUCT(SavedAccumulator, sparse, spec, step, count, sum, indices, row_counts, accepted, stale)
GP_STRUCT(AccumulatorImage::Take, number, call, required, result)
GP_STRUCT(AccumulatorImage, saved, incarnation, admissions, step_changes, takes, last_take)
GP_STRUCT(effect::Judged, call, admission, added)
GP_STRUCT(effect::TakeQueued, call, required)
GP_STRUCT(effect::TakeCancelled, number)
GP_STRUCT(effect::Acknowledged, call)
GP_STRUCT(effect::StepSet, call, step)

// The job
GP_STRUCT(BadPushes, outlying, overflowing, latest, latest_at, logged_at)
GP_STRUCT(LocalSum, weight, is_closed, reported, batch_time, batch_weight)
GP_STRUCT(Worker, holds_lease, pushed, waits, is_member, has_deserted, last_heard, last_push,
          last_idle, connection, gone_until, accepted, stale, stale_streak, bad_pushes, sum,
          working_on, started, paces, lateness, timed_pushes)
GP_STRUCT(Bulletin::Riders, hyperparameters, scheduled, extras)
GP_STRUCT(Claims::Work, parts, given_out, unfinished)
GP_STRUCT(PartRequest, key, parts, finished, wants_another)
GP_STRUCT(Round, step, is_first, count, weight, changes, began, first_gradient, quorum_met,
          start_quorum)
GP_STRUCT(NormLevel, usual, first_steps, far_steps)
GP_STRUCT(PeerWatch::Outlier, worker, measure, typical)
GP_STRUCT(Book::Reader, kept, has_lost_some, queued, last_asked)
GP_STRUCT(UncopiedPush, call, worker, weight, batches, was_awaited)
GP_STRUCT(Job, spec, max_workers, incarnation, origin, now, wake_at, closed, is_gone, settings,
          starting_hyperparameters, bulletin, round, copies_pushes, uncopied, published, accepted,
          stale, pace, health, roster, restored_holders, restored_leases_end, claims, ledger,
          awaited, tables, date, tend_at)
GP_STRUCT(PushVerdict, accepted, step, next_step, incarnation, stale_streak, warning,
          has_target_weight, batches)
GP_STRUCT(Coordinator::Read, what, min_step, worker, since, verdict, batches, call)

// Records
GP_STRUCT(input::Push, worker, stamp, weight, riders, batches, digest, revision, is_preview,
          changes)
GP_STRUCT(input::Report, worker, stamp, weight, batches)
GP_STRUCT(input::Report::Answer, is_enough, batches)
GP_STRUCT(input::Step, push, since)
GP_STRUCT(input::Pull, worker, min_step, since)
GP_STRUCT(input::Serve, worker)
GP_STRUCT(input::Assign, step, taken_under)
GP_STRUCT(input::Join, worker, wanted, update)
GP_STRUCT(input::Heartbeat, worker, connection)
GP_STRUCT(input::Disconnect, worker, connection)
GP_STRUCT(input::Leave, worker)
GP_STRUCT(input::Claim, key)
GP_STRUCT(input::ClaimPart, worker, request)
GP_STRUCT(input::TakeBatches, worker, data, batches, unpushed, wait)
GP_STRUCT(input::BeginTask, worker, key, since, wait)
GP_STRUCT(input::EndTask, worker, key, since, is_finished)
GP_STRUCT(input::SetHyperparameters, changes)
GP_STRUCT(input::Reconfigure, values, names)
GP_STRUCT(input::ReconfigureTable, table, values, names)
GP_STRUCT(input::Edit, names, extras, only_at, worker)
GP_STRUCT(input::GetState, worker)
GP_STRUCT(input::Load, state, incarnation)
GP_STRUCT(input::Close, reason, is_for_good)
GP_STRUCT(input::Cancel, wait)
GP_STRUCT(PushSize, squares, overflow, overflow_unless_clipped)
GP_STRUCT(Findings, refusal, type, size)
GP_STRUCT(Parameters::Update, step, hyperparameters, max_norm, changes)
GP_STRUCT(Order, kind, call, record, incarnation, discount, outdated, is_awaited, count, update,
          is_whole_step, date, tables)
GP_STRUCT(Record, number, time, call, found, input, orders, date)

// The share
GP_STRUCT(Bundle, worker, gradients, weight, discount, metrics, is_rounded, is_lent, size, growth)
GP_STRUCT(CopiedSum::Terms, dense, scale, sparse, weight)
GP_STRUCT(CopiedSum::Mean, mean, weight)
GP_STRUCT(CopiedSum, gradients, weight, metrics, kept)
GP_STRUCT(VariableEdit, values, masks)
GP_STRUCT(Cargo::Assigned, values)
GP_STRUCT(Cargo::Sighted, ids)
GP_STRUCT(Cargo::Imported, table, rows)
GP_STRUCT(Cargo::Deleted, table, ids)
GP_STRUCT(Cargo::SetAside, id, target)
GP_STRUCT(Cargo, what)
GP_STRUCT(Parameters::Reduced, step, buffers, rows)
GP_STRUCT(EmbeddingTable::Unsaved, edition, barred)
GP_STRUCT(Share::Unsaved, incarnation, summary, gradient, reduced, table_calls, tables)
GP_STRUCT(EngineImage, spec, step, variables, optimizer_state, unsaved, sum)

// Entries and letters
GP_STRUCT(failover::ModelImage, engine, coordinator, max_workers, norms_owed)
GP_STRUCT(failover::ObjectImage, identity, name, creator, what)
GP_STRUCT(failover::Entry::Decided, model, record, cargo)
GP_STRUCT(failover::Entry::Affected, accumulator, effect)
GP_STRUCT(failover::Entry::Created, image, is_from_checkpoint, inheritance)
GP_STRUCT(failover::Entry::Deleted, identity, call)
GP_STRUCT(server::Registry::Answers, deletions, sources)
GP_STRUCT(failover::Entry::Sourced, call, checkpoint)
GP_STRUCT(failover::Entry::Norm, model, squares)
GP_STRUCT(failover::Entry::Cut, through)
GP_STRUCT(failover::Entry, index, is_shared, what)
GP_STRUCT(letter::Join, has_begun, saves, shard_count, checkpoint, folder_id)
GP_STRUCT(letter::Have, index, is_whole)
GP_STRUCT(letter::Filed, outcome, manifests)
GP_STRUCT(letter::ImageBegins, lineage, confirmed, answers)
GP_STRUCT(letter::ImageOfObject, image)
GP_STRUCT(letter::ImageOfRows, model, table, rows)
GP_STRUCT(letter::Entries, entries, confirmed)
GP_STRUCT(letter::Filing, kind, checkpoint, name, offset, size, bytes, keep, folder_id, origin)
GP_STRUCT(letter::Refused, why)
GP_STRUCT(letter::Survey, generation, shard_count)
GP_STRUCT(letter::Shared, generation, entry)
GP_STRUCT(letter::Confirmed, generation, index)
GP_STRUCT(letter::Surveyed, generation, lineage, held, last)
GP_STRUCT(letter::Secured, generation, index)
GP_STRUCT(letter::Squares, generation, model, squares)
GP_STRUCT(letter::Note, bytes)

}  // namespace cereal
// NOLINTEND(readability-identifier-naming)

namespace gradpool::failover {
namespace {

template <typename T>
Parcel PackAny(const T& value) {
  Parcel parcel;
  std::ostringstream text;
  cereal::UserDataAdapter<wire::PayloadWriter, cereal::Writer>(parcel.payload, text)(value);
  parcel.text = std::move(text).str();
  return parcel;
}

template <typename T>
absl::Status UnpackAny(const std::string& bytes, wire::PayloadReader payload, T& value) {
  try {
    std::istringstream text(bytes);
    cereal::UserDataAdapter<wire::PayloadReader, cereal::Reader>(payload, text)(value);
    return absl::OkStatus();
  } catch (const std::exception& error) {
    return InvalidArgument("a letter cannot be read: %s", error.what());
  }
}

}  // namespace

Parcel Pack(const Letter& letter) { return PackAny(letter); }

absl::StatusOr<Letter> Unpack(const std::string& text, wire::PayloadReader payload) {
  Letter letter;
  GP_RETURN_IF_ERROR(UnpackAny(text, std::move(payload), letter));
  return letter;
}

std::string Pack(const Coordinator& coordinator) { return PackAny(coordinator).text; }

absl::Status Unpack(const std::string& text, Coordinator& into) {
  return UnpackAny(text, {}, into);
}

}  // namespace gradpool::failover
