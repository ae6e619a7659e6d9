// The calls on a model that are not part of a step.
#include <utility>

#include "base/status.h"
#include "client/description.h"
#include "client/pushes.h"
#include "client/split_call.h"
#include "gradpool/model.h"
#include "spec/comparison.h"
#include "spec/forms.h"
#include "wire/messages/messages.h"

namespace gradpool {
namespace {

using client::Answer;
using client::Request;

Request PartRequest(const client::Handle& handle, const std::string& key, int64_t parts,
                    const std::vector<int64_t>& finished) {
  Request request;
  v1::ClaimPartRequest& claim = *request.message.mutable_claim_part();
  claim.set_name(handle.name);
  claim.set_worker(handle.connection->options().worker);
  claim.set_key(key);
  claim.set_parts(parts);
  claim.mutable_finished()->Assign(finished.begin(), finished.end());
  return request;
}

absl::StatusOr<TaskClaim> SendTask(const client::Handle& handle, const std::string& key,
                                   v1::TaskAction action, const TaskOptions& options) {
  Request request;
  v1::TaskRequest& task = *request.message.mutable_task();
  task.set_name(handle.name);
  task.set_worker(handle.connection->options().worker);
  task.set_key(key);
  task.set_action(action);
  task.set_wait(options.wait && action == v1::TASK_ACTION_UNSPECIFIED);
  wire::Encode(options.since.value_or(handle.last_result()), *task.mutable_since());
  GP_ASSIGN_OR_RETURN(const Answer answer, handle.Call(std::move(request), options.call));
  return TaskClaim{answer.message.task().won(), wire::Decode(answer.message.task().job())};
}

}  // namespace

absl::StatusOr<bool> Model::Edit(const NamedTensors& variables, const EditOptions& options) const {
  GP_RETURN_IF_ERROR(ValidateExtras(options.extras));
  const client::Splitter* splitter = handle_->splitter.get();
  const auto masks = splitter != nullptr ? splitter->Split(options.masks) : std::nullopt;
  const auto shares = masks ? splitter->Split(variables) : std::nullopt;
  size_t shard = 0;
  const auto fill = [&](const NamedTensors& share, Request& request) {
    v1::EditRequest& edit = *request.message.mutable_edit();
    edit.set_name(name());
    request.payload.Put(share, *edit.mutable_variables());
    request.payload.Put(shares ? (*masks)[shard] : options.masks, *edit.mutable_masks());
    if (shard++ > 0) return;
    edit.set_worker(handle_->connection->options().worker);
    wire::EncodeEach(options.extras, *edit.mutable_extras());
    if (options.only_at) wire::Encode(*options.only_at, *edit.mutable_only_at());
    for (const auto& [variable, value] : variables) {
      if (!share.contains(variable)) edit.add_elsewhere(variable);
    }
  };
  GP_ASSIGN_OR_RETURN(const auto answers,
                      client::SendShares(*handle_, variables, shares, options.call, fill));
  return answers.front().message.edit().applied();
}

absl::StatusOr<TaskClaim> Model::BeginTask(const std::string& key,
                                           const TaskOptions& options) const {
  return SendTask(*handle_, key, v1::TASK_ACTION_UNSPECIFIED, options);
}

absl::Status Model::FinishTask(const std::string& key, const TaskOptions& options) const {
  return SendTask(*handle_, key, v1::TASK_ACTION_FINISH, options).status();
}

absl::Status Model::AbandonTask(const std::string& key, const CallOptions& options) const {
  return SendTask(*handle_, key, v1::TASK_ACTION_ABANDON, {.call = options}).status();
}

absl::Status Model::Leave(const CallOptions& options) const {
  GP_RETURN_IF_ERROR(handle_->sum.PushLast(*handle_, options));
  client::DropQueues(*handle_);
  Request request;
  request.message.mutable_leave()->set_name(name());
  request.message.mutable_leave()->set_worker(handle_->connection->options().worker);
  return handle_->Call(std::move(request), options).status();
}

absl::StatusOr<bool> Model::Claim(const std::string& key, const CallOptions& options) const {
  Request request;
  request.message.mutable_claim()->set_name(name());
  request.message.mutable_claim()->set_key(key);
  GP_ASSIGN_OR_RETURN(const Answer answer, handle_->Call(std::move(request), options));
  return answer.message.claim().won();
}

absl::StatusOr<PartClaim> Model::ClaimPart(const std::string& key, int64_t parts,
                                           const std::vector<int64_t>& finished,
                                           const CallOptions& options) const {
  GP_ASSIGN_OR_RETURN(const Answer answer,
                      handle_->Call(PartRequest(*handle_, key, parts, finished), options));
  const v1::ClaimPartResponse& claimed = answer.message.claim_part();
  return PartClaim{claimed.has_part() ? std::optional(claimed.part()) : std::nullopt,
                   claimed.unfinished()};
}

absl::Status Model::FinishParts(const std::string& key, int64_t parts,
                                const std::vector<int64_t>& finished,
                                const CallOptions& options) const {
  Request request = PartRequest(*handle_, key, parts, finished);
  request.message.mutable_claim_part()->set_only_finish(true);
  return handle_->Call(std::move(request), options).status();
}

absl::Status Model::SetHyperparameters(const Hyperparameters& values, const std::string& group,
                                       const CallOptions& options) const {
  Request request;
  v1::SetHyperparametersRequest& message = *request.message.mutable_set_hyperparameters();
  message.set_name(name());
  wire::Encode(HyperparametersByGroup{{group, values}}, *message.mutable_hyperparameters());
  return handle_->Call(std::move(request), options).status();
}

absl::Status Model::Reconfigure(const std::function<void(Settings&)>& edit,
                                const CallOptions& options) const {
  GP_ASSIGN_OR_RETURN(const ModelInfo info, Info(options));
  Settings edited = info.spec.settings;
  edit(edited);
  Request request;
  v1::ReconfigureRequest& message = *request.message.mutable_reconfigure();
  message.set_name(name());
  wire::Encode(edited, *message.mutable_settings());
  for (const std::string& changed : ChangedSettings(info.spec.settings, edited)) {
    message.add_names(changed);
  }
  return handle_->Call(std::move(request), options).status();
}

absl::StatusOr<ModelState> Model::StateDict(const CallOptions& options) const {
  Request request;
  request.message.mutable_get_state()->set_name(name());
  request.message.mutable_get_state()->set_worker(handle_->connection->options().worker);
  GP_ASSIGN_OR_RETURN(auto answers, client::SendToAll(*handle_, std::move(request), options));
  return client::Gather<ModelState>(*handle_, answers, [](Answer& answer) {
    return wire::Decode(answer.message.get_state().state(), answer.payload);
  });
}

absl::Status Model::LoadStateDict(const ModelState& state, const CallOptions& options) const {
  const auto fill = [&](const ModelState& share, Request& request) {
    request.message.mutable_load_state()->set_name(name());
    wire::Encode(share, request.payload, *request.message.mutable_load_state()->mutable_state());
  };
  GP_RETURN_IF_ERROR(client::Scatter(*handle_, state, options, fill).status());
  handle_->reached_step = state.step;
  return absl::OkStatus();
}

absl::StatusOr<int64_t> Model::Checkpoint(const std::string& tag,
                                          const CallOptions& options) const {
  GP_ASSIGN_OR_RETURN(const CheckpointInfo saved,
                      client::Checkpoint(*handle_->connection, tag, options));
  if (const auto step = saved.steps.find(name()); step != saved.steps.end()) return step->second;
  return Failure(absl::StatusCode::kNotFound,
                 "model %s is no longer on the server, so checkpoint %d does not have it",
                 Quote(name()), saved.number);
}

absl::StatusOr<ModelInfo> Model::Info(const CallOptions& options) const {
  return client::DescribeModel(*handle_->connection, name(), options);
}

}  // namespace gradpool
