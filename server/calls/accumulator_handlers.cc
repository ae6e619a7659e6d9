// The methods of bare accumulators.
#include <type_traits>

#include "base/random.h"
#include "server/calls/methods.h"
#include "server/saving/checkpointer.h"
#include "spec/comparison.h"
#include "spec/validation.h"
#include "wire/messages/messages.h"

namespace gradpool::server {
namespace {

// Calls `body` with the dense or the sparse accumulator that `hosted` is.
template <typename Body>
absl::Status WithAccumulator(const Hosted& hosted, Body body) {
  if (const auto* dense = std::get_if<std::shared_ptr<HostedDense>>(&hosted)) return body(*dense);
  if (const auto* sparse = std::get_if<std::shared_ptr<HostedSparse>>(&hosted))
    return body(*sparse);
  return InvalidArgument("this name belongs to %s, not to an accumulator", KindOf(hosted));
}

template <typename Body>
absl::Status WithAccumulator(const std::string& name, Call& call, Body body) {
  call.SetSubject("accumulator", name);
  GP_ASSIGN_OR_RETURN(const Hosted hosted, call.daemon().registry.Find(name));
  return WithAccumulator(hosted, body);
}

template <typename Kind>
absl::Status Apply(HostedAccumulator<Kind>& accumulator, const v1::ApplyRequest& request,
                   Call& call) {
  GP_ASSIGN_OR_RETURN(Gradient any, call.payload().Get(request.gradient()));
  auto* gradient = std::get_if<typename Kind::Gradient>(&any);
  if (gradient == nullptr) {
    return InvalidArgument("%s", request.gradient().has_dense()
                                     ? "it sums IndexedSlices, but this gradient is dense"
                                     : "it sums dense tensors, but this gradient is IndexedSlices");
  }
  const Stamp stamp = {request.incarnation(), request.local_step()};
  std::optional<Admission> admission;
  if (call.is_preview()) {
    GP_ASSIGN_OR_RETURN(admission, accumulator.Preview(call.id(), stamp, std::move(*gradient)));
    if (!admission) return Proceed(call);
  } else {
    GP_ASSIGN_OR_RETURN(admission, accumulator.Apply(call.id(), stamp, std::move(*gradient),
                                                     call.TakeReservation()));
  }
  v1::ApplyResponse& response = *call.reply().message.mutable_apply();
  response.set_accepted(admission->accepted);
  response.set_global_step(admission->step);
  response.set_incarnation(admission->incarnation);
  return Answered(call);
}

template <typename Kind>
absl::Status Take(const std::shared_ptr<HostedAccumulator<Kind>>& accumulator, int64_t required,
                  const CallPtr& call) {
  const auto fill = [weak = std::weak_ptr(accumulator), id = call->id()](const auto& gradient,
                                                                         Reply& reply) {
    reply.payload.Put(gradient, *reply.message.mutable_take()->mutable_gradient());
    reply.acknowledged = [weak, id] {
      if (const auto alive = weak.lock()) alive->Acknowledge(id);
    };
  };
  const WaitId take =
      accumulator->Take(call->id(), required, AnswerLater<typename Kind::Gradient>(call, fill));
  call->Await(
      {[=] { return accumulator->Cancel(take); }, [=] { return accumulator->Explain(take); }});
  return absl::OkStatus();
}

}  // namespace

absl::Status Handle(const v1::OpenAccumulatorRequest& request, const CallPtr& call) {
  call->SetSubject("accumulator", request.name());
  GP_ASSIGN_OR_RETURN(const AccumulatorSpec spec, wire::Decode(request.spec()));
  GP_RETURN_IF_ERROR(Validate(spec));
  const bool sparse = request.spec().sparse();
  Daemon& daemon = call->daemon();
  GP_ASSIGN_OR_RETURN(const auto opened, daemon.registry.Open(request.name(), call->id(), [&] {
    return daemon.Created(request.name(), call->id(),
                          sparse ? Hosted(HostedSparse::Create(spec, RandomId(), daemon.runtime))
                                 : Hosted(HostedDense::Create(spec, RandomId(), daemon.runtime)));
  }));
  GP_RETURN_IF_ERROR(CheckCreated(*opened, request.must_create()));
  if (opened->created) daemon.checkpointer->Soon();
  return WithAccumulator(opened->hosted, [&](const auto& accumulator) {
    if (accumulator->Info().sparse != sparse) {
      return InvalidArgument("it is %s, but this call asks for a %s one", KindOf(opened->hosted),
                             sparse ? "sparse" : "dense");
    }
    GP_RETURN_IF_ERROR(CheckJoin(accumulator->spec(), spec));
    v1::OpenAccumulatorResponse& response = *call->reply().message.mutable_open_accumulator();
    response.set_created(opened->created);
    response.set_incarnation(accumulator->incarnation());
    return Answered(*call);
  });
}

absl::Status Handle(const v1::ApplyRequest& request, const CallPtr& call) {
  return WithAccumulator(request.name(), *call, [&](const auto& accumulator) {
    return Apply(*accumulator, request, *call);
  });
}

absl::Status Handle(const v1::TakeRequest& request, const CallPtr& call) {
  return WithAccumulator(request.name(), *call, [&](const auto& accumulator) {
    return Take(accumulator, request.num_required(), call);
  });
}

absl::Status Handle(const v1::SetGlobalStepRequest& request, const CallPtr& call) {
  return WithAccumulator(request.name(), *call, [&](const auto& accumulator) {
    GP_RETURN_IF_ERROR(accumulator->SetGlobalStep(call->id(), request.step()));
    return Answered(*call);
  });
}

absl::Status Handle(const v1::DescribeAccumulatorRequest& request, const CallPtr& call) {
  return WithAccumulator(request.name(), *call, [&](const auto& accumulator) {
    AccumulatorInfo info = accumulator->Info();
    info.name = request.name();
    wire::Encode(info, *call->reply().message.mutable_describe_accumulator()->mutable_info());
    return Answered(*call);
  });
}

}  // namespace gradpool::server
