// Dispatch, and the methods of the server as a whole.
#include "server/handlers.h"

#include <type_traits>

#include "base/version.h"
#include "wire/messages.h"

namespace gradpool::server {
namespace {

absl::Status Handle(const v1::DescribeServerRequest& request, const CallPtr& call) {
  return AnswerWith(*call, [&](v1::AnyResponse& message) {
    v1::DescribeServerResponse& response = *message.mutable_describe_server();
    const MemoryBudget::Usage usage = call->host().runtime.budget.usage();
    response.set_version(kVersion);
    response.set_memory_limit(usage.limit);
    response.set_memory_stored(usage.stored);
    response.set_memory_in_flight(usage.in_flight);
    if (request.brief()) return;
    for (const auto& entry : call->host().registry.All()) {
      const auto describe = [&](const auto& object) {
        auto info = object->Info();
        info.name = entry.first;
        if constexpr (std::is_same_v<decltype(info), ModelInfo>) {
          wire::Encode(info, *response.add_models());
        } else {
          wire::Encode(info, *response.add_accumulators());
        }
      };
      std::visit(describe, entry.second);
    }
  });
}

absl::Status Handle(const v1::DeleteRequest& request, const CallPtr& call) {
  call->SetSubject("deleting", request.name());
  GP_RETURN_IF_ERROR(call->host().registry.Delete(request.name(), call->id()));
  return AnswerWith(*call, [](v1::AnyResponse& message) { message.mutable_delete_(); });
}

absl::Status Handle(const v1::StopRequest& /*request*/, const CallPtr& call) {
  // The answer is queued first, so that it is not overtaken by the shutdown.
  const absl::Status status =
      AnswerWith(*call, [](v1::AnyResponse& message) { message.mutable_stop(); });
  call->host().request_stop();
  return status;
}

}  // namespace

absl::Status Dispatch(const CallPtr& call) {
  using Any = v1::AnyRequest;
  const Any& request = call->request();
  switch (request.method_case()) {
    case Any::kOpenAccumulator:
      return Handle(request.open_accumulator(), call);
    case Any::kApply:
      return Handle(request.apply(), call);
    case Any::kTake:
      return Handle(request.take(), call);
    case Any::kSetGlobalStep:
      return Handle(request.set_global_step(), call);
    case Any::kDescribeAccumulator:
      return Handle(request.describe_accumulator(), call);
    case Any::kOpenModel:
      return Handle(request.open_model(), call);
    case Any::kPush:
      return Handle(request.push(), call);
    case Any::kPull:
      return Handle(request.pull(), call);
    case Any::kStep:
      return Handle(request.step(), call);
    case Any::kLeave:
      return Handle(request.leave(), call);
    case Any::kLookup:
      return Handle(request.lookup(), call);
    case Any::kImportRows:
      return Handle(request.import_rows(), call);
    case Any::kExportRows:
      return Handle(request.export_rows(), call);
    case Any::kClaim:
      return Handle(request.claim(), call);
    case Any::kClaimPart:
      return Handle(request.claim_part(), call);
    case Any::kSetHyperparameters:
      return Handle(request.set_hyperparameters(), call);
    case Any::kReconfigure:
      return Handle(request.reconfigure(), call);
    case Any::kTakeGradient:
      return Handle(request.take_gradient(), call);
    case Any::kAssign:
      return Handle(request.assign(), call);
    case Any::kGetState:
      return Handle(request.get_state(), call);
    case Any::kLoadState:
      return Handle(request.load_state(), call);
    case Any::kDescribeModel:
      return Handle(request.describe_model(), call);
    case Any::kDescribeServer:
      return Handle(request.describe_server(), call);
    case Any::kDelete:
      return Handle(request.delete_(), call);
    case Any::kStop:
      return Handle(request.stop(), call);
    case Any::kCheckpoint:
    case Any::METHOD_NOT_SET:
      break;
  }
  return InvalidArgument("the request names no method");
}

bool MayBlock(const v1::AnyRequest& request) {
  return request.has_open_model() || request.has_open_accumulator() || request.has_delete_();
}

absl::StatusOr<std::shared_ptr<HostedModel>> FindModel(const std::string& name, Call& call) {
  call.SetSubject("model", name);
  return call.host().registry.FindModel(name);
}

absl::Status CheckCreated(const Registry::Opened& opened, bool must_create) {
  if (opened.created || !must_create) return absl::OkStatus();
  return Failure(absl::StatusCode::kAlreadyExists,
                 "%s of this name exists already, and joining it was ruled out",
                 KindOf(opened.hosted));
}

}  // namespace gradpool::server
