#include "client/pushes.h"

#include <algorithm>
#include <utility>

#include "base/memory/buffer.h"
#include "base/random.h"
#include "base/text/text.h"
#include "client/digest.h"
#include "client/segment_pool.h"
#include "client/split_call.h"
#include "spec/forms.h"
#include "spec/validation.h"
#include "wire/frames/gradients.h"

namespace gradpool::client {
namespace {

// What only shard 0 reads.
void EncodeRiders(const Outgoing& outgoing, const Hand& hand, v1::PushRequest& push) {
  const PushOptions& options = outgoing.options;
  wire::Encode(options.hyperparameters, *push.mutable_hyperparameters());
  wire::Encode(options.scheduled, *push.mutable_scheduled());
  wire::EncodeEach(options.extras, *push.mutable_extras());
  BatchRequests batches;
  for (const auto& [feed, request] : hand.requests) batches[feed->name()] = request;
  if (outgoing.stash != nullptr) outgoing.stash->NameIn(batches);
  wire::EncodeEach(batches, *push.mutable_batches());
}

v1::PushRequest& BeginPush(const Handle& handle, const Outgoing& outgoing,
                           v1::AnyRequest& message) {
  if (!outgoing.is_step) return *message.mutable_push();
  v1::StepRequest& step = *message.mutable_step();
  // Changes are to the exact values.
  if (outgoing.changes == v1::CHANGES_UNSPECIFIED) step.set_round_to(RoundTo(handle));
  EncodeNames(outgoing.options.names, step);
  wire::Encode(outgoing.options.since.value_or(handle.last_result()), *step.mutable_since());
  return *step.mutable_push();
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

// Before the handle moves to `incarnation`.
void NoteStep(Handle& handle, int64_t step, uint64_t incarnation) {
  const int64_t before = handle.reached_step.exchange(step);
  if (step > 0 || before == 0 || incarnation == handle.incarnation) return;
  handle.connection->options().on_warning(absl::StrFormat(
      "model %s has gone back from step %d to its start, by a load or a restore or because the "
      "server crashed before it had saved a step",
      Quote(handle.name), before));
}

}  // namespace

v1::DataType RoundTo(const Handle& handle) {
  const wire::Rounding rounding = handle.connection->compression().round_to;
  return rounding ? wire::Encode(*rounding) : v1::DATA_TYPE_UNSPECIFIED;
}

ResultRoom RoomFor(const Handle& handle, const std::optional<std::vector<std::string>>& names,
                   bool is_rounded) {
  if (!handle.result_segments) return {};
  handle.result_segments->Trim();
  // Rounded variables get their segment when they are widened.
  if (is_rounded && handle.connection->compression().round_to) return {};
  ResultRoom room = {.own = handle.result_segments};
  const auto add = [&](const Tensor& variable) {
    room.expected_bytes += variable.byte_size() + kBufferAlignment;
  };
  const NamedTensors& all = handle.spec.variables;
  if (!names) {
    for (const auto& [name, variable] : all) add(variable);
    return room;
  }
  for (const std::string& name : *names) {
    if (const auto found = all.find(name); found != all.end()) add(found->second);
  }
  return room;
}

std::shared_ptr<Hand> TakeHand(const Handle& handle) {
  auto hand = std::make_shared<Hand>();
  MutexLock lock(handle.mu);
  uint64_t begun_at = 0;
  for (const auto& [name, feed] : handle.feeds) begun_at = std::max(begun_at, feed->begun_at());
  for (const auto& [name, feed] : handle.feeds) {
    if (auto request = feed->BeginPush(begun_at))
      hand->requests.emplace_back(feed, *std::move(request));
  }
  return hand;
}

void DropQueues(const Handle& handle) {
  MutexLock lock(handle.mu);
  for (const auto& [name, feed] : handle.feeds) feed->DropQueue();
}

absl::StatusOr<std::vector<Answer>> SendPush(Handle& handle, const Outgoing& outgoing) {
  const PushOptions& options = outgoing.options;
  const int64_t local_step = outgoing.local_step;
  const std::shared_ptr<Hand> hand = options.hand ? options.hand : TakeHand(handle);
  // A batch with nothing to learn from has a loss of 0 / 0.
  const NamedGradients none;
  const NamedGradients& gradients = options.weight == 0 ? none : outgoing.gradients;
  const uint64_t incarnation =
      options.since ? options.since->incarnation : handle.incarnation.load();
  Compressor compressor(handle.connection->compression(), handle.spec, handle.leftovers,
                        incarnation, options.weight);
  bool is_first_share = true;
  const auto fill = [&](const NamedGradients& share, Request& request) {
    v1::PushRequest& push = BeginPush(handle, outgoing, request.message);
    if (outgoing.is_step) request.room = RoomFor(handle, options.names, /*is_rounded=*/true);
    push.set_name(handle.name);
    push.set_worker(handle.connection->options().worker);
    push.set_incarnation(incarnation);
    push.set_local_step(local_step);
    push.set_changes(outgoing.changes);
    push.set_weight(options.weight);
    push.mutable_deposits()->Assign(options.deposits.begin(), options.deposits.end());
    if (options.weight != 0) wire::Encode(options.metrics, *push.mutable_metrics());
    compressor.Encode(share, request.payload, push);
    if (!std::exchange(is_first_share, false)) return;
    EncodeRiders(outgoing, *hand, push);
    const Bookmark since = options.since.value_or(handle.last_result());
    if (since.incarnation == incarnation) push.set_revision(since.revision);
    if (options.deposits.empty()) push.set_digest(DigestOf(gradients, local_step));
  };
  GP_RETURN_IF_ERROR(ValidateExtras(options.extras));
  auto answers = Scatter(handle, gradients, options.call, fill);
  if (MayHaveCounted(answers)) compressor.Accepted();
  hand->End(answers.ok() ? wire::DecodeEach(VerdictIn(*answers).batches()) : BatchGrants());
  return answers;
}

absl::StatusOr<uint64_t> SendDeposit(Handle& handle, const NamedGradients& gradients,
                                     const CallOptions& options) {
  const Compression& compression = handle.connection->compression();
  // What packing leaves over must be kept only if the push counts, and the sender is not told.
  if (compression.gradients != Compression::Gradients::kWhole)
    return absl::UnimplementedError("packed gradients cannot be deposited");
  const uint64_t id = RandomId();
  const uint64_t replaced = handle.last_deposit.exchange(id);
  Compressor compressor(compression, handle.spec, handle.leftovers, handle.incarnation, 1);
  const auto fill = [&](const NamedGradients& share, Request& request) {
    v1::DepositRequest& deposit = *request.message.mutable_deposit();
    deposit.set_id(id);
    deposit.set_replaces(replaced);
    deposit.mutable_push()->set_name(handle.name);
    compressor.Encode(share, request.payload, *deposit.mutable_push());
  };
  GP_RETURN_IF_ERROR(Scatter(handle, gradients, options, fill).status());
  return id;
}

Verdict DecodeVerdict(Handle& handle, const std::vector<Answer>& answers) {
  const v1::PushResponse& response = VerdictIn(answers);
  handle.sum.has_target = response.has_target_weight();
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

absl::StatusOr<Snapshot> DecodeSnapshot(Handle& handle, std::vector<Answer>& answers) {
  const auto pull = [](const v1::AnyResponse& message) -> const v1::PullResponse& {
    return message.has_step() ? message.step().pull() : message.pull();
  };
  const auto decode = [&](Answer& answer) {
    auto variables = answer.payload.Get<NamedTensors>(pull(answer.message).variable_list());
    if (variables.ok()) Widen(handle.spec, *variables, handle.result_segments.get());
    return variables;
  };
  GP_ASSIGN_OR_RETURN(NamedTensors variables, Gather<NamedTensors>(handle, answers, decode));
  const v1::PullResponse& first = pull(answers.front().message);
  NoteStep(handle, first.step(), first.incarnation());
  handle.incarnation = first.incarnation();
  Snapshot snapshot = {DecodeSummary(answers, pull), first.step(), std::move(variables),
                       first.incarnation(), wire::Decode(first.news())};
  MutexLock lock(handle.mu);
  handle.seen = snapshot.bookmark();
  return snapshot;
}

absl::StatusOr<std::optional<NamedTensors>> DecodeChanges(const Handle& handle,
                                                          std::vector<Answer>& answers) {
  if (!answers.front().message.step().pull().has_changes()) return std::nullopt;
  return Gather<NamedTensors>(handle, answers, [](Answer& answer) -> absl::StatusOr<NamedTensors> {
    NamedTensors added;
    for (const auto& [name, message] : answer.message.step().pull().added()) {
      GP_ASSIGN_OR_RETURN(Gradient change, wire::DecodeGradient(message, answer.payload));
      added[name] = std::get<Tensor>(std::move(change));
    }
    return added;
  });
}

absl::StatusOr<Reported> Report(Handle& handle, const Bookmark& computed_at, double weight,
                                const Hand& hand, const CallOptions& options) {
  Request request;
  v1::ReportRequest& report = *request.message.mutable_report();
  report.set_name(handle.name);
  report.set_worker(handle.connection->options().worker);
  report.set_incarnation(computed_at.incarnation);
  report.set_local_step(computed_at.step);
  report.set_weight(weight);
  for (auto [feed, batches] : hand.requests) {
    SpanSet kept(batches.kept);
    kept.Add(SpanSet(std::exchange(batches.trained, {})));
    batches.kept = kept.spans();
    wire::Encode(batches, (*report.mutable_batches())[feed->name()]);
  }
  GP_ASSIGN_OR_RETURN(const Answer answer, handle.Call(std::move(request), options));
  const v1::ReportResponse& response = answer.message.report();
  return Reported{response.is_enough(), wire::DecodeEach(response.batches())};
}

}  // namespace gradpool::client
