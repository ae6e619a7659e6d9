// The calls that a worker makes at every step.
#include "gradpool/model.h"

#include <cmath>
#include <functional>
#include <utility>

#include "base/status.h"
#include "base/text/text.h"
#include "client/digest.h"
#include "client/feed.h"
#include "client/split_call.h"
#include "spec/forms.h"
#include "wire/messages/messages.h"

namespace gradpool {
namespace {

using client::Answer;
using client::Handle;
using client::Request;

v1::DataType RoundTo(const Handle& handle) {
  const wire::Rounding rounding = handle.connection->compression().round_to;
  return rounding ? wire::Encode(*rounding) : v1::DATA_TYPE_UNSPECIFIED;
}

// What only shard 0 reads.
void EncodeRiders(const PushOptions& options, const client::Hand& hand, v1::PushRequest& push) {
  wire::Encode(options.hyperparameters, *push.mutable_hyperparameters());
  wire::Encode(options.scheduled, *push.mutable_scheduled());
  wire::EncodeEach(options.extras, *push.mutable_extras());
  for (const auto& [feed, request] : hand.requests) {
    wire::Encode(request, (*push.mutable_batches())[feed->name()]);
  }
}

const v1::PushResponse& VerdictIn(const std::vector<Answer>& answers) {
  const v1::AnyResponse& message = answers.front().message;
  return message.has_step() ? message.step().push() : message.push();
}

// Leftovers are better lost than sent twice, so a push whose fate is unknown is taken to count.
bool MayHaveCounted(const absl::StatusOr<std::vector<Answer>>& answers) {
  const absl::Status& status = answers.status();
  if (!status.ok()) {
    return absl::IsDeadlineExceeded(status) || absl::IsCancelled(status) ||
           absl::IsUnavailable(status) || absl::IsDataLoss(status);
  }
  return VerdictIn(*answers).accepted();
}

// `begin(v1::AnyRequest&)` chooses the method, and returns the push within it.
template <typename Begin>
absl::StatusOr<std::vector<Answer>> SendPush(const Model& model, Handle& handle,
                                             const NamedGradients& given, int64_t local_step,
                                             const PushOptions& options, Begin begin) {
  const std::shared_ptr<client::Hand> hand = options.hand ? options.hand : model.TakeHand();
  // A batch with nothing to learn from has a loss of 0 / 0.
  const NamedGradients none;
  const NamedGradients& gradients = options.weight == 0 ? none : given;
  const uint64_t incarnation =
      options.since ? options.since->incarnation : handle.incarnation.load();
  client::Compressor compressor(handle.connection->compression(), handle.spec, handle.leftovers,
                                incarnation, options.weight);
  bool is_first_share = true;
  const auto fill = [&](const NamedGradients& share, Request& request) {
    v1::PushRequest& push = begin(request.message);
    push.set_name(handle.name);
    push.set_worker(handle.connection->options().worker);
    push.set_incarnation(incarnation);
    push.set_local_step(local_step);
    push.set_weight(options.weight);
    if (options.weight != 0) wire::Encode(options.metrics, *push.mutable_metrics());
    compressor.Encode(share, request.payload, push);
    if (!std::exchange(is_first_share, false)) return;
    EncodeRiders(options, *hand, push);
    const Bookmark since = options.since.value_or(handle.last_result());
    if (since.incarnation == incarnation) push.set_revision(since.revision);
    push.set_digest(client::DigestOf(gradients, local_step));
  };
  GP_RETURN_IF_ERROR(ValidateExtras(options.extras));
  auto answers = client::Scatter(handle, gradients, options.call, fill);
  if (MayHaveCounted(answers)) compressor.Accepted();
  hand->End(answers.ok() ? wire::DecodeEach(VerdictIn(*answers).batches()) : BatchGrants());
  return answers;
}

template <typename Message>
void EncodeNames(const std::optional<std::vector<std::string>>& names, Message& message) {
  message.set_as_list(true);
  message.set_only_named(names.has_value());
  if (names) message.mutable_names()->Assign(names->begin(), names->end());
}

// Before the handle moves to `incarnation`.
void NoteStep(Handle& handle, int64_t step, uint64_t incarnation) {
  const int64_t before = handle.reached_step.exchange(step);
  if (step > 0 || before == 0 || incarnation == handle.incarnation) return;
  handle.connection->options().on_warning(absl::StrFormat(
      "model %s has gone back from step %d to its start, by a load or a restore or because the "
      "server crashed before it had saved a step",
      Quote(handle.name), before));
}

Verdict DecodeVerdict(Handle& handle, const v1::PushResponse& response) {
  const ClientOptions& options = handle.connection->options();
  NoteStep(handle, response.step(), response.incarnation());
  if (!response.warning().empty()) {
    options.on_warning(absl::StrFormat("model %s: %s", Quote(handle.name), response.warning()));
  }
  if (response.accepted()) return {.accepted = true, .step = response.step()};
  if (handle.spec.variables.empty()) handle.incarnation = response.incarnation();
  if (response.stale_streak() == kStaleStreakWarning) {
    options.on_warning(absl::StrFormat(
        "model %s: the last %d pushes of worker %s were all stale, so its data is not being "
        "learned. Pull before each batch, give it smaller batches, or raise grace or max_staleness",
        Quote(handle.name), response.stale_streak(), Quote(options.worker)));
  }
  return {.accepted = false, .reason = "stale", .step = response.step()};
}

// `get(const v1::AnyResponse&)` finds the response that has a `summary`.
template <typename Get>
StepSummary DecodeSummary(const std::vector<Answer>& answers, Get get) {
  StepSummary summary = wire::Decode(get(answers.front().message).summary());
  for (size_t shard = 1; shard < answers.size(); ++shard) {
    summary.grad_norm =
        std::hypot(summary.grad_norm, get(answers[shard].message).summary().grad_norm());
  }
  return summary;
}

absl::StatusOr<Snapshot> DecodeSnapshot(Handle& handle, std::vector<Answer>& answers) {
  const auto pull = [](const v1::AnyResponse& message) -> const v1::PullResponse& {
    return message.has_step() ? message.step().pull() : message.pull();
  };
  const auto decode = [&](Answer& answer) {
    auto variables = answer.payload.Get<NamedTensors>(pull(answer.message).variable_list());
    if (variables.ok()) client::Widen(handle.spec, *variables);
    return variables;
  };
  GP_ASSIGN_OR_RETURN(NamedTensors variables,
                      client::Gather<NamedTensors>(handle, answers, decode));
  const v1::PullResponse& first = pull(answers.front().message);
  NoteStep(handle, first.step(), first.incarnation());
  handle.incarnation = first.incarnation();
  Snapshot snapshot = {DecodeSummary(answers, pull), first.step(), std::move(variables),
                       first.incarnation(), wire::Decode(first.news())};
  MutexLock lock(handle.mu);
  handle.seen = snapshot.bookmark();
  return snapshot;
}

}  // namespace

Model::Model(std::shared_ptr<Handle> handle) : handle_(std::move(handle)) {}

const std::string& Model::name() const { return handle_->name; }
bool Model::created() const { return handle_->created; }
const ModelSpec& Model::spec() const { return handle_->spec; }

absl::StatusOr<Snapshot> Model::Pull(const PullOptions& options) const {
  Request request;
  v1::PullRequest& pull = *request.message.mutable_pull();
  pull.set_name(name());
  pull.set_worker(handle_->connection->options().worker);
  pull.set_min_step(options.min_step.value_or(0));
  EncodeNames(options.names, pull);
  wire::Encode(options.since.value_or(handle_->last_result()), *pull.mutable_since());
  GP_ASSIGN_OR_RETURN(auto answers, client::SendToAll(*handle_, std::move(request), options.call));
  return DecodeSnapshot(*handle_, answers);
}

absl::StatusOr<Verdict> Model::Push(const NamedGradients& gradients, int64_t local_step,
                                    const PushOptions& options) const {
  const auto begin = [](v1::AnyRequest& message) -> auto& { return *message.mutable_push(); };
  GP_ASSIGN_OR_RETURN(const auto answers,
                      SendPush(*this, *handle_, gradients, local_step, options, begin));
  return DecodeVerdict(*handle_, VerdictIn(answers));
}

absl::StatusOr<StepResult> Model::Step(const NamedGradients& gradients, int64_t local_step,
                                       const PushOptions& options) const {
  const auto begin = [&](v1::AnyRequest& message) -> auto& {
    v1::StepRequest& step = *message.mutable_step();
    step.set_round_to(RoundTo(*handle_));
    EncodeNames(options.names, step);
    wire::Encode(options.since.value_or(handle_->last_result()), *step.mutable_since());
    return *step.mutable_push();
  };
  GP_ASSIGN_OR_RETURN(auto answers,
                      SendPush(*this, *handle_, gradients, local_step, options, begin));
  Verdict verdict = DecodeVerdict(*handle_, VerdictIn(answers));
  GP_ASSIGN_OR_RETURN(Snapshot snapshot, DecodeSnapshot(*handle_, answers));
  return StepResult{std::move(snapshot), verdict.accepted, std::move(verdict.reason)};
}

absl::StatusOr<Verdict> Model::Skip(int64_t local_step, const CallOptions& options) const {
  return Push({}, local_step, {.weight = 0, .call = options});
}

absl::StatusOr<LookupResult> Model::Lookup(const NamedTensors& ids,
                                           const LookupOptions& options) const {
  const auto fill = [&](const NamedTensors& share, Request& request) {
    v1::LookupRequest& lookup = *request.message.mutable_lookup();
    lookup.set_name(name());
    lookup.set_worker(handle_->connection->options().worker);
    lookup.set_read_only(!options.create);
    if (options.create) lookup.set_round_to(RoundTo(*handle_));
    request.payload.Put(share, *lookup.mutable_ids());
  };
  const auto split = handle_->splitter ? handle_->splitter->SplitLookup(ids) : std::nullopt;
  GP_ASSIGN_OR_RETURN(
      auto answers,
      client::SendShares(*handle_, ids, split ? std::optional(split->ids) : std::nullopt,
                         options.call, fill));
  const auto decode = [&](Answer& answer) {
    auto rows = answer.payload.Get(answer.message.lookup().rows());
    if (rows.ok()) client::Widen(spec(), *rows);
    return rows;
  };
  const auto join = [&](const auto& rows) { return client::Splitter::JoinLookup(*split, rows); };
  GP_ASSIGN_OR_RETURN(NamedTensors rows,
                      client::Gather<NamedTensors>(*handle_, answers, decode, join));
  const v1::LookupResponse& first = answers.front().message.lookup();
  handle_->reached_step = first.step();
  if (spec().variables.empty()) {
    // With nothing to pull, these are the weights that the worker holds.
    MutexLock lock(handle_->mu);
    handle_->seen = {handle_->incarnation, first.step(), handle_->seen.revision};
  }
  return LookupResult{first.step(), std::move(rows), first.incarnation()};
}

absl::StatusOr<StepGradient> Model::Take(const CallOptions& options) const {
  Request request;
  request.message.mutable_take_gradient()->set_name(name());
  GP_ASSIGN_OR_RETURN(auto answers, client::SendToAll(*handle_, std::move(request), options));
  const auto decode = [](Answer& answer) {
    return answer.payload.Get(answer.message.take_gradient().gradients());
  };
  GP_ASSIGN_OR_RETURN(NamedGradients gradients,
                      client::Gather<NamedGradients>(*handle_, answers, decode));
  const v1::TakeGradientResponse& first = answers.front().message.take_gradient();
  MutexLock lock(handle_->mu);
  handle_->taken_step = first.step();
  handle_->taken_under = first.incarnation();
  return StepGradient{DecodeSummary(answers, std::mem_fn(&v1::AnyResponse::take_gradient)),
                      first.step(), std::move(gradients)};
}

absl::StatusOr<int64_t> Model::Assign(const NamedTensors& variables,
                                      const CallOptions& options) const {
  v1::AssignRequest assign;
  assign.set_name(name());
  {
    // So that a gradient is applied once, however many have taken it.
    MutexLock lock(handle_->mu);
    if (handle_->taken_step) assign.set_step(*handle_->taken_step);
    assign.set_incarnation(handle_->taken_under);
  }
  const auto fill = [&](const NamedTensors& share, Request& request) {
    *request.message.mutable_assign() = assign;
    request.payload.Put(share, *request.message.mutable_assign()->mutable_variables());
  };
  GP_ASSIGN_OR_RETURN(const auto answers, client::Scatter(*handle_, variables, options, fill));
  return handle_->reached_step = answers.front().message.assign().step();
}

std::future<absl::StatusOr<Snapshot>> Model::PullAsync(const PullOptions& options) const {
  return std::async(std::launch::async, &Model::Pull, *this, options);
}

std::future<absl::StatusOr<StepResult>> Model::StepAsync(const NamedGradients& gradients,
                                                         int64_t local_step,
                                                         const PushOptions& options) const {
  PushOptions with_hand = options;
  if (!with_hand.hand) with_hand.hand = TakeHand();
  return std::async(std::launch::async, &Model::Step, *this, gradients, local_step,
                    std::move(with_hand));
}

std::future<absl::StatusOr<LookupResult>> Model::LookupAsync(const NamedTensors& ids,
                                                             const LookupOptions& options) const {
  return std::async(std::launch::async, &Model::Lookup, *this, ids, options);
}

std::future<absl::StatusOr<StepGradient>> Model::TakeAsync(const CallOptions& options) const {
  return std::async(std::launch::async, &Model::Take, *this, options);
}

}  // namespace gradpool
