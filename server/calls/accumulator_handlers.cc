// The methods of bare accumulators.
#include <type_traits>

#include "base/random.h"
#include "server/calls/handlers.h"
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
  GP_ASSIGN_OR_RETURN(const Hosted hosted, call.host().registry.Find(name));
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
  return AnswerWith(call, [&](v1::AnyResponse& message) {
    message.mutable_apply()->set_accepted(admission->accepted);
    message.mutable_apply()->set_global_step(admission->step);
    message.mutable_apply()->set_incarnation(admission->incarnation);
  });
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
  Host& host = call->host();
  GP_ASSIGN_OR_RETURN(const auto opened, host.registry.Open(request.name(), call->id(), [&] {
    return sparse ? Hosted(HostedSparse::Create(spec, RandomId(), host.runtime))
                  : Hosted(HostedDense::Create(spec, RandomId(), host.runtime));
  }));
  GP_RETURN_IF_ERROR(CheckCreated(*opened, request.must_create()));
  if (opened->created) host.checkpointer->Soon();
  return WithAccumulator(opened->hosted, [&](const auto& accumulator) {
    if (accumulator->Info().sparse != sparse) {
      return InvalidArgument("it is %s, but this call asks for a %s one", KindOf(opened->hosted),
                             sparse ? "sparse" : "dense");
    }
    GP_RETURN_IF_ERROR(CheckJoin(accumulator->spec(), spec));
    return AnswerWith(*call, [&](v1::AnyResponse& message) {
      message.mutable_open_accumulator()->set_created(opened->created);
      message.mutable_open_accumulator()->set_incarnation(accumulator->incarnation());
    });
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
    return AnswerWith(*call, [](v1::AnyResponse& message) { message.mutable_set_global_step(); });
  });
}

absl::Status Handle(const v1::DescribeAccumulatorRequest& request, const CallPtr& call) {
  return WithAccumulator(request.name(), *call, [&](const auto& accumulator) {
    AccumulatorInfo info = accumulator->Info();
    info.name = request.name();
    return AnswerWith(*call, [&](v1::AnyResponse& message) {
      wire::Encode(info, *message.mutable_describe_accumulator()->mutable_info());
    });
  });
}

}  // namespace gradpool::server
