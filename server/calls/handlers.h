// What the handlers of methods are made of.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <utility>

#include "server/calls/call.h"

namespace gradpool::server {

using OrStaged = absl::StatusOr<Staged>;

// AlreadyExists if the call had to create what it has only found.
inline absl::Status CheckCreated(const Registry::Opened& opened, bool must_create) {
  if (opened.created || !must_create) return absl::OkStatus();
  return Failure(absl::StatusCode::kAlreadyExists,
                 "%s of this name exists already, and joining it was ruled out",
                 KindOf(opened.hosted));
}

inline absl::StatusOr<wire::Rounding> DecodeRounding(v1::DataType round_to) {
  if (round_to == v1::DATA_TYPE_UNSPECIFIED) return std::nullopt;
  if (round_to == v1::DATA_TYPE_BFLOAT16) return DType::kBFloat16;
  if (round_to == v1::DATA_TYPE_FLOAT16) return DType::kFloat16;
  return InvalidArgument("round_to is %d; it must be bfloat16 or float16, or left out", round_to);
}

// For a handler that has written its reply.
inline absl::Status Answered(Call& call) {
  call.Answer(absl::OkStatus());
  return absl::OkStatus();
}

inline absl::Status Proceed(Call& call) {
  call.Proceed();
  return absl::OkStatus();
}

// A callback for StatusOr<T> that answers with the failure, or with what `fill(T&, Reply&)` writes.
template <typename T, typename Fill>
std::function<void(absl::StatusOr<T>)> AnswerLater(const CallPtr& call, Fill fill) {
  return [call, fill = std::move(fill)](absl::StatusOr<T> result) {
    if (result.ok()) fill(*result, call->reply());
    call->Answer(result.status());
  };
}

// For Part::serve: answers with the failure, or with what `fill(Share&, Reply&)` writes or returns.
template <typename Fill>
Engine::Task ServeWith(const CallPtr& call, Fill fill) {
  return [call, fill = std::move(fill)](const absl::StatusOr<Share*>& share) {
    share.ok() ? call->AnswerConfirmed(fill(**share, call->reply())) : call->Answer(share.status());
  };
}

// What a standby needs of the call's part, if the daemon may have one.
template <typename What>
Cargo CargoOf(const Call& call, const What& what) {
  return call.daemon().member != nullptr ? Cargo{what} : Cargo();
}

inline constexpr auto kNoFill = [](const auto& /*answer*/, Reply& /*reply*/) {};

// Appends the call to its model's log, and has `fill(In::Answer&, Reply&)` write what is decided
// into the reply. If the part has a `serve`, that completes the reply. `awaited` leads up to the
// model's own account of what a waiting call lacks.
template <typename In, typename Fill = decltype(kNoFill)>
absl::Status Submit(const CallPtr& call, In input, Fill fill = {},
                    std::shared_ptr<Part> part = nullptr, std::string awaited = "") {
  const std::shared_ptr<HostedModel> model = call->model();
  const bool is_served = part && part->serve;
  const WaitId wait =
      model->Submit(call->id(), std::move(input), std::move(part),
                    [call, fill = std::move(fill), is_served,
                     is_preview = call->is_preview()](absl::StatusOr<typename In::Answer> answer) {
                      if (is_preview && IsUndecided(answer.status()))
                        return call->Continue([call] { call->Proceed(); });
                      if (answer.ok()) fill(*answer, call->reply());
                      if (!answer.ok() || !is_served) call->Answer(answer.status());
                    });
  if (wait == 0 && !is_served) return absl::OkStatus();
  call->Await({[model, wait] { return model->Cancel(wait); },
               [model, wait, awaited = std::move(awaited)] {
                 return awaited +
                        (wait != 0 ? model->Explain(wait) : "the answer is being computed");
               }});
  return absl::OkStatus();
}

// For Staged::decide: as Submit, once every shard has its part.
template <typename In, typename Fill = decltype(kNoFill)>
Staged::Decide Submitter(const CallPtr& call, In input, Fill fill = {}, std::string awaited = "") {
  return [call, input = std::move(input), fill = std::move(fill),
          awaited = std::move(awaited)](std::shared_ptr<Part> part) mutable {
    return Submit(call, std::move(input), fill, std::move(part), std::move(awaited));
  };
}

// A read cannot wait for memory once it has been decided. So shard 0 waits for room for its reply
// first, which holds back the other shards too, and they count theirs even beyond their limits.
inline Staged::Decide WithRoomFor(const CallPtr& call, uint64_t bytes, Staged::Decide decide) {
  return [call, bytes, decide = std::move(decide)](std::shared_ptr<Part> part) {
    call->Reserve(bytes, [call, decide, part = std::move(part)](Charge room) {
      call->reply().charge = std::move(room);
      return decide(part);
    });
    return absl::OkStatus();
  };
}

// A read that copies `size_of(const Parameters&)` bytes, by `copy(Share&, Reply&)`.
template <typename SizeOf, typename Copy>
Staged StageCopy(const CallPtr& call, const SizeOf& size_of, const Copy& copy,
                 const Staged::Decide& decide) {
  const auto serve = ServeWith(call, [&call = *call, size_of, copy](Share& share, Reply& reply) {
    const uint64_t bytes = size_of(share.parameters());
    GP_RETURN_IF_ERROR(call.CheckCouldReserve(bytes));
    call.CountReply(bytes);
    copy(share, reply);
    return absl::OkStatus();
  });
  const auto measure_first = [call, size_of, decide](const std::shared_ptr<Part>& part) {
    Engine& engine = call->model()->engine();
    engine.WithShare(
        [=](const absl::StatusOr<Share*>& share) {
          if (!share.ok()) return call->Answer(share.status());
          call->Run(
              std::bind_front(WithRoomFor(call, size_of((*share)->parameters()), decide), part));
        },
        Engine::kMuchWork);
    engine.strand().Drain();
    return absl::OkStatus();
  };
  return {{.serve = serve, .serve_bytes = Engine::kMuchWork}, measure_first};
}

}  // namespace gradpool::server
