#include "gradpool/accumulator.h"

#include <utility>

#include "base/status.h"
#include "base/text/text.h"
#include "client/connection.h"
#include "wire/messages/messages.h"

namespace gradpool {

using client::Answer;
using client::Request;

template <typename G>
BasicAccumulator<G>::BasicAccumulator(std::shared_ptr<client::Handle> handle)
    : handle_(std::move(handle)) {}

template <typename G>
const std::string& BasicAccumulator<G>::name() const {
  return handle_->name;
}

template <typename G>
bool BasicAccumulator<G>::created() const {
  return handle_->created;
}

template <typename G>
absl::StatusOr<bool> BasicAccumulator<G>::Apply(const G& gradient, int64_t local_step,
                                                const CallOptions& options) const {
  Request request;
  v1::ApplyRequest& apply = *request.message.mutable_apply();
  apply.set_name(name());
  apply.set_local_step(local_step);
  apply.set_incarnation(handle_->incarnation);
  request.payload.Put(gradient, *apply.mutable_gradient());
  GP_ASSIGN_OR_RETURN(const Answer answer, handle_->connection->Call(std::move(request), options));
  const v1::ApplyResponse& applied = answer.message.apply();
  if (!applied.accepted()) handle_->incarnation = applied.incarnation();
  return applied.accepted();
}

template <typename G>
absl::StatusOr<G> BasicAccumulator<G>::Take(int64_t num_required,
                                            const CallOptions& options) const {
  Request request;
  request.message.mutable_take()->set_name(name());
  request.message.mutable_take()->set_num_required(num_required);
  request.resume_key = absl::StrFormat("take %d of %s", num_required, name());
  GP_ASSIGN_OR_RETURN(Answer answer, handle_->connection->Call(std::move(request), options));
  GP_ASSIGN_OR_RETURN(Gradient taken, answer.payload.Get(answer.message.take().gradient()));
  if (G* gradient = std::get_if<G>(&taken)) return std::move(*gradient);
  return FailedPrecondition("accumulator %s has been replaced by one of the other kind",
                            Quote(name()));
}

template <typename G>
std::future<absl::StatusOr<G>> BasicAccumulator<G>::TakeAsync(int64_t num_required,
                                                              const CallOptions& options) const {
  return std::async(std::launch::async, &BasicAccumulator::Take, *this, num_required, options);
}

template <typename G>
absl::Status BasicAccumulator<G>::SetGlobalStep(int64_t step, const CallOptions& options) const {
  Request request;
  request.message.mutable_set_global_step()->set_name(name());
  request.message.mutable_set_global_step()->set_step(step);
  return handle_->connection->Call(std::move(request), options).status();
}

template <typename G>
absl::StatusOr<AccumulatorInfo> BasicAccumulator<G>::Info(const CallOptions& options) const {
  Request request;
  request.message.mutable_describe_accumulator()->set_name(name());
  GP_ASSIGN_OR_RETURN(const Answer answer, handle_->connection->Call(std::move(request), options));
  return wire::Decode(answer.message.describe_accumulator().info());
}

template class BasicAccumulator<Tensor>;
template class BasicAccumulator<IndexedSlices>;

}  // namespace gradpool
