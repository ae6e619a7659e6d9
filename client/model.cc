// The calls that a worker makes at every step.
#include "gradpool/model.h"

#include <functional>
#include <utility>

#include "base/status.h"
#include "base/text/text.h"
#include "client/pushes.h"
#include "client/split_call.h"
#include "client/table_reads.h"
#include "wire/messages/messages.h"

namespace gradpool {
namespace {

using client::Answer;
using client::Handle;
using client::Request;

using client::DecodeSnapshot;
using client::DecodeSummary;
using client::DecodeVerdict;

// A copy of a result that shares no memory with it, and has no news.
Snapshot CopyOf(Snapshot snapshot) {
  for (auto& [name, value] : snapshot.variables) value = value.Clone();
  snapshot.news = {.revision = snapshot.news.revision, .epochs = std::move(snapshot.news.epochs)};
  return snapshot;
}

void Hold(Handle& handle, const Snapshot& snapshot, const PushOptions& options) {
  std::optional<Snapshot> copy = CopyOf(snapshot);
  MutexLock lock(handle.mu);
  handle.held.swap(copy);
  handle.held_names = options.names;
}

// What a Step returns that has only summed its gradients.
absl::StatusOr<Snapshot> SameVariables(const Model& model, Handle& handle,
                                       const PushOptions& options) {
  const Bookmark seen = options.since.value_or(handle.last_result());
  if (options.keeps_variables)
    return Snapshot{{}, seen.step, {}, seen.incarnation, {seen.revision}};
  {
    MutexLock lock(handle.mu);
    if (handle.held && handle.held->bookmark() == seen && handle.held_names == options.names)
      return CopyOf(*handle.held);
  }
  GP_ASSIGN_OR_RETURN(Snapshot pulled, model.Pull({options.names, {}, options.call, seen}));
  Hold(handle, pulled, options);
  return pulled;
}

}  // namespace

Model::Model(std::shared_ptr<Handle> handle) : handle_(std::move(handle)) {}

const std::string& Model::name() const { return handle_->name; }
bool Model::created() const { return handle_->created; }
const ModelSpec& Model::spec() const { return handle_->spec; }
const std::optional<WarmStart>& Model::warm_start() const { return handle_->warm_start; }

absl::StatusOr<Snapshot> Model::Pull(const PullOptions& options) const {
  Request request;
  v1::PullRequest& pull = *request.message.mutable_pull();
  pull.set_name(name());
  pull.set_worker(handle_->connection->options().worker);
  pull.set_min_step(options.min_step.value_or(0));
  if (options.is_rounded) pull.set_round_to(client::RoundTo(*handle_));
  client::EncodeNames(options.names, pull);
  wire::Encode(options.since.value_or(handle_->last_result()), *pull.mutable_since());
  if (options.changes.empty()) {
    request.room = client::RoomFor(*handle_, options.names, options.is_rounded);
    GP_ASSIGN_OR_RETURN(auto answers,
                        client::SendToAll(*handle_, std::move(request), options.call));
    return DecodeSnapshot(*handle_, answers);
  }
  std::map<std::string, client::TableRequest> tables;
  for (const auto& [table, cursor] : options.changes) tables[table].cursor = cursor;
  GP_ASSIGN_OR_RETURN(client::TablesRead read,
                      client::ReadTables(*handle_, pull, tables, options.call));
  GP_ASSIGN_OR_RETURN(Snapshot snapshot, DecodeSnapshot(*handle_, read.answers));
  for (auto& [table, result] : read.tables) snapshot.changes[table] = std::move(result.changes);
  return snapshot;
}

absl::StatusOr<Verdict> Model::Push(const NamedGradients& gradients, int64_t local_step,
                                    const PushOptions& options) const {
  if (handle_->sum.is_used()) {
    GP_ASSIGN_OR_RETURN(const auto answers, handle_->sum.Offer(*handle_, gradients, local_step,
                                                               options, /*is_step=*/false));
    return DecodeVerdict(*handle_, *answers);
  }
  GP_ASSIGN_OR_RETURN(const auto answers, client::SendPush(*handle_, {gradients, local_step,
                                                                      options, /*is_step=*/false}));
  return DecodeVerdict(*handle_, answers);
}

absl::StatusOr<StepResult> Model::Step(const NamedGradients& gradients, int64_t local_step,
                                       const PushOptions& options) const {
  std::optional<std::vector<Answer>> answers;
  if (handle_->sum.is_used()) {
    GP_ASSIGN_OR_RETURN(
        answers, handle_->sum.Offer(*handle_, gradients, local_step, options, /*is_step=*/true));
  } else {
    GP_ASSIGN_OR_RETURN(
        answers, client::SendPush(*handle_, {gradients, local_step, options, /*is_step=*/true}));
  }
  if (!answers) {
    GP_ASSIGN_OR_RETURN(Snapshot same, SameVariables(*this, *handle_, options));
    return StepResult{std::move(same), /*accepted=*/true, "summed"};
  }
  Verdict verdict = DecodeVerdict(*handle_, *answers);
  GP_ASSIGN_OR_RETURN(Snapshot snapshot, DecodeSnapshot(*handle_, *answers));
  if (handle_->sum.has_target && !options.keeps_variables) Hold(*handle_, snapshot, options);
  return StepResult{std::move(snapshot), verdict.accepted, std::move(verdict.reason)};
}

absl::StatusOr<uint64_t> Model::Deposit(const NamedGradients& gradients,
                                        const CallOptions& options) const {
  return client::SendDeposit(*handle_, gradients, options);
}

absl::StatusOr<Verdict> Model::Skip(int64_t local_step, const CallOptions& options) const {
  return Push({}, local_step, {.weight = 0, .call = options});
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

std::future<absl::StatusOr<StepGradient>> Model::TakeAsync(const CallOptions& options) const {
  return std::async(std::launch::async, &Model::Take, *this, options);
}

}  // namespace gradpool
