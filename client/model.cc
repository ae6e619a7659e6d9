// The calls that a worker makes at every step.
#include "gradpool/model.h"

#include <cmath>
#include <functional>
#include <utility>

#include "base/status.h"
#include "base/text.h"
#include "client/split_call.h"
#include "wire/messages.h"

namespace gradpool {
namespace {

using client::Answer;
using client::Handle;
using client::Request;

client::Compressor CompressorFor(Handle& handle, const PushOptions& options) {
  return {handle.connection->compression(), handle.spec, handle.leftovers, handle.incarnation,
          options.weight};
}

v1::DataType RoundTo(const Handle& handle) {
  const wire::Rounding rounding = handle.connection->compression().round_to;
  return rounding ? wire::Encode(*rounding) : v1::DATA_TYPE_UNSPECIFIED;
}

// All but the gradients.
void EncodePush(const Handle& handle, int64_t local_step, const PushOptions& options,
                v1::PushRequest& push) {
  push.set_name(handle.name);
  push.set_worker(handle.connection->options().worker);
  push.set_incarnation(handle.incarnation);
  push.set_local_step(local_step);
  push.set_weight(options.weight);
  wire::Encode(options.metrics, *push.mutable_metrics());
  wire::Encode(options.hyperparameters, *push.mutable_hyperparameters());
}

// Leftovers are better lost than sent twice, so a push whose fate is unknown is taken to count.
bool MayHaveCounted(const absl::StatusOr<std::vector<Answer>>& answers) {
  const absl::Status& status = answers.status();
  if (!status.ok()) {
    return absl::IsDeadlineExceeded(status) || absl::IsCancelled(status) ||
           absl::IsUnavailable(status) || absl::IsDataLoss(status);
  }
  const v1::AnyResponse& message = answers->front().message;
  return message.push().accepted() || message.step().push().accepted();
}

template <typename Fill>
absl::StatusOr<std::vector<Answer>> SendPush(const Handle& handle, const NamedGradients& gradients,
                                             const PushOptions& options,
                                             client::Compressor& compressor, Fill fill) {
  auto answers = client::Scatter(handle, gradients, options.call, fill);
  if (MayHaveCounted(answers)) compressor.Accepted();
  return answers;
}

template <typename Message>
void EncodeNames(const std::optional<std::vector<std::string>>& names, Message& message) {
  message.set_as_list(true);
  message.set_only_named(names.has_value());
  if (names) message.mutable_names()->Assign(names->begin(), names->end());
}

Verdict DecodeVerdict(Handle& handle, const v1::PushResponse& response) {
  if (response.accepted()) return {.accepted = true, .step = response.step()};
  if (handle.spec.variables.empty()) handle.incarnation = response.incarnation();
  if (response.stale_streak() == kStaleStreakWarning) {
    const ClientOptions& options = handle.connection->options();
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
  handle.incarnation = first.incarnation();
  return Snapshot{DecodeSummary(answers, pull), first.step(), std::move(variables)};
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
  GP_ASSIGN_OR_RETURN(auto answers, client::SendToAll(*handle_, std::move(request), options.call));
  return DecodeSnapshot(*handle_, answers);
}

absl::StatusOr<Verdict> Model::Push(const NamedGradients& gradients, int64_t local_step,
                                    const PushOptions& options) const {
  client::Compressor compressor = CompressorFor(*handle_, options);
  const auto fill = [&](const NamedGradients& share, Request& request) {
    v1::PushRequest& push = *request.message.mutable_push();
    EncodePush(*handle_, local_step, options, push);
    compressor.Encode(share, request.payload, push);
  };
  GP_ASSIGN_OR_RETURN(const auto answers, SendPush(*handle_, gradients, options, compressor, fill));
  return DecodeVerdict(*handle_, answers.front().message.push());
}

absl::StatusOr<StepResult> Model::Step(const NamedGradients& gradients, int64_t local_step,
                                       const PushOptions& options) const {
  client::Compressor compressor = CompressorFor(*handle_, options);
  const auto fill = [&](const NamedGradients& share, Request& request) {
    v1::StepRequest& step = *request.message.mutable_step();
    EncodePush(*handle_, local_step, options, *step.mutable_push());
    compressor.Encode(share, request.payload, *step.mutable_push());
    step.set_round_to(RoundTo(*handle_));
    EncodeNames(options.names, step);
  };
  GP_ASSIGN_OR_RETURN(auto answers, SendPush(*handle_, gradients, options, compressor, fill));
  Verdict verdict = DecodeVerdict(*handle_, answers.front().message.step().push());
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
      client::SendShares(*handle_->connection, ids,
                         split ? std::optional(split->ids) : std::nullopt, options.call, fill));
  const auto decode = [&](Answer& answer) {
    auto rows = answer.payload.Get(answer.message.lookup().rows());
    if (rows.ok()) client::Widen(spec(), *rows);
    return rows;
  };
  const auto join = [&](const auto& rows) { return client::Splitter::JoinLookup(*split, rows); };
  GP_ASSIGN_OR_RETURN(NamedTensors rows,
                      client::Gather<NamedTensors>(*handle_, answers, decode, join));
  return LookupResult{answers.front().message.lookup().step(), std::move(rows)};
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
  return answers.front().message.assign().step();
}

std::future<absl::StatusOr<Snapshot>> Model::PullAsync(const PullOptions& options) const {
  return std::async(std::launch::async, &Model::Pull, *this, options);
}

std::future<absl::StatusOr<StepResult>> Model::StepAsync(const NamedGradients& gradients,
                                                         int64_t local_step,
                                                         const PushOptions& options) const {
  return std::async(std::launch::async, &Model::Step, *this, gradients, local_step, options);
}

std::future<absl::StatusOr<LookupResult>> Model::LookupAsync(const NamedTensors& ids,
                                                             const LookupOptions& options) const {
  return std::async(std::launch::async, &Model::Lookup, *this, ids, options);
}

std::future<absl::StatusOr<StepGradient>> Model::TakeAsync(const CallOptions& options) const {
  return std::async(std::launch::async, &Model::Take, *this, options);
}

}  // namespace gradpool
