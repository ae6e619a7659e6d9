// The calls that a worker makes at every step.
#include "gradpool/model.h"

#include <utility>

#include "base/status.h"
#include "base/text.h"
#include "client/connection.h"
#include "wire/messages.h"

namespace gradpool {
namespace {

using client::Answer;
using client::Handle;
using client::Request;

void EncodePush(const Handle& handle, const NamedGradients& gradients, int64_t local_step,
                const PushOptions& options, wire::PayloadWriter& payload, v1::PushRequest& push) {
  push.set_name(handle.name);
  push.set_worker(handle.connection->options().worker);
  push.set_incarnation(handle.incarnation);
  push.set_local_step(local_step);
  push.set_weight(options.weight);
  wire::Encode(options.metrics, *push.mutable_metrics());
  wire::Encode(options.hyperparameters, *push.mutable_hyperparameters());
  payload.Put(gradients, *push.mutable_gradients());
}

template <typename Message>
void EncodeNames(const std::optional<std::vector<std::string>>& names, Message& message) {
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

absl::StatusOr<Snapshot> DecodeSnapshot(Handle& handle, const v1::PullResponse& response,
                                        wire::PayloadReader& payload) {
  GP_ASSIGN_OR_RETURN(NamedTensors variables, payload.Get(response.variables()));
  handle.incarnation = response.incarnation();
  return Snapshot{wire::Decode(response.summary()), response.step(), std::move(variables)};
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
  GP_ASSIGN_OR_RETURN(Answer answer, handle_->connection->Call(std::move(request), options.call));
  return DecodeSnapshot(*handle_, answer.message.pull(), answer.payload);
}

absl::StatusOr<Verdict> Model::Push(const NamedGradients& gradients, int64_t local_step,
                                    const PushOptions& options) const {
  Request request;
  EncodePush(*handle_, gradients, local_step, options, request.payload,
             *request.message.mutable_push());
  GP_ASSIGN_OR_RETURN(const Answer answer,
                      handle_->connection->Call(std::move(request), options.call));
  return DecodeVerdict(*handle_, answer.message.push());
}

absl::StatusOr<StepResult> Model::Step(const NamedGradients& gradients, int64_t local_step,
                                       const PushOptions& options) const {
  Request request;
  EncodePush(*handle_, gradients, local_step, options, request.payload,
             *request.message.mutable_step()->mutable_push());
  EncodeNames(options.names, *request.message.mutable_step());
  GP_ASSIGN_OR_RETURN(Answer answer, handle_->connection->Call(std::move(request), options.call));
  const v1::StepResponse& response = answer.message.step();
  Verdict verdict = DecodeVerdict(*handle_, response.push());
  GP_ASSIGN_OR_RETURN(Snapshot snapshot, DecodeSnapshot(*handle_, response.pull(), answer.payload));
  return StepResult{std::move(snapshot), verdict.accepted, std::move(verdict.reason)};
}

absl::StatusOr<Verdict> Model::Skip(int64_t local_step, const CallOptions& options) const {
  return Push({}, local_step, {.weight = 0, .call = options});
}

absl::StatusOr<LookupResult> Model::Lookup(const NamedTensors& ids,
                                           const LookupOptions& options) const {
  Request request;
  v1::LookupRequest& lookup = *request.message.mutable_lookup();
  lookup.set_name(name());
  lookup.set_worker(handle_->connection->options().worker);
  lookup.set_read_only(!options.create);
  request.payload.Put(ids, *lookup.mutable_ids());
  GP_ASSIGN_OR_RETURN(Answer answer, handle_->connection->Call(std::move(request), options.call));
  GP_ASSIGN_OR_RETURN(NamedTensors rows, answer.payload.Get(answer.message.lookup().rows()));
  return LookupResult{answer.message.lookup().step(), std::move(rows)};
}

absl::StatusOr<StepGradient> Model::Take(const CallOptions& options) const {
  Request request;
  request.message.mutable_take_gradient()->set_name(name());
  GP_ASSIGN_OR_RETURN(Answer answer, handle_->connection->Call(std::move(request), options));
  const v1::TakeGradientResponse& response = answer.message.take_gradient();
  GP_ASSIGN_OR_RETURN(NamedGradients gradients, answer.payload.Get(response.gradients()));
  MutexLock lock(handle_->mu);
  handle_->taken_step = response.step();
  handle_->taken_under = response.incarnation();
  return StepGradient{wire::Decode(response.summary()), response.step(), std::move(gradients)};
}

absl::StatusOr<int64_t> Model::Assign(const NamedTensors& variables,
                                      const CallOptions& options) const {
  Request request;
  v1::AssignRequest& assign = *request.message.mutable_assign();
  assign.set_name(name());
  {
    // So that a gradient is applied once, however many have taken it.
    MutexLock lock(handle_->mu);
    if (handle_->taken_step) assign.set_step(*handle_->taken_step);
    assign.set_incarnation(handle_->taken_under);
  }
  request.payload.Put(variables, *assign.mutable_variables());
  GP_ASSIGN_OR_RETURN(const Answer answer, handle_->connection->Call(std::move(request), options));
  return answer.message.assign().step();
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
