// Calls on a model's tensors, which on a cluster have a part for each shard.
#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "base/status.h"
#include "base/text/text.h"
#include "client/connection.h"
#include "client/splitter.h"

namespace gradpool::client {

// Sends what `fill(const T&, Request&)` writes for each of the shares, in their order. With none it
// sends the whole to one server: a lone one, or shard 0, which then says why the whole does not fit
// the model. `sender` is a Connection or a Handle.
template <typename Sender, typename T, typename Fill>
absl::StatusOr<std::vector<Answer>> SendShares(Sender& sender, const T& whole,
                                               const Splitter::Shares<T>& shares,
                                               const CallOptions& options, Fill fill) {
  std::vector<Request> requests(shares ? shares->size() : 1);
  for (size_t shard = 0; shard < requests.size(); ++shard)
    fill(shares ? (*shares)[shard] : whole, requests[shard]);
  return sender.CallAll(std::move(requests), options);
}

template <typename T, typename Fill>
absl::StatusOr<std::vector<Answer>> Scatter(const Handle& handle, const T& whole,
                                            const CallOptions& options, Fill fill) {
  return SendShares(handle, whole, handle.splitter ? handle.splitter->Split(whole) : std::nullopt,
                    options, fill);
}

// For a request with no tensors.
inline absl::StatusOr<std::vector<Answer>> SendToAll(const Handle& handle, Request request,
                                                     const CallOptions& options) {
  std::vector<Request> requests(handle.connection->num_shards() - 1, request);
  requests.push_back(std::move(request));
  return handle.CallAll(std::move(requests), options);
}

// What `decode(Answer&)` gives for a lone answer, or `join` makes of what it gives for each.
template <typename T, typename Decode, typename Join>
absl::StatusOr<T> Gather(const Handle& handle, std::vector<Answer>& answers, Decode decode,
                         Join join) {
  if (answers.size() == 1) return decode(answers.front());
  std::vector<T> shares;
  for (Answer& answer : answers) {
    GP_ASSIGN_OR_RETURN(shares.emplace_back(), decode(answer));
  }
  if (std::optional<T> whole = join(shares)) return *std::move(whole);
  return FailedPrecondition("model %s has been replaced by one of another form; open it again",
                            Quote(handle.name));
}

template <typename T, typename Decode>
absl::StatusOr<T> Gather(const Handle& handle, std::vector<Answer>& answers, Decode decode) {
  return Gather<T>(handle, answers, decode,
                   [&](const std::vector<T>& shares) { return handle.splitter->Join(shares); });
}

}  // namespace gradpool::client
