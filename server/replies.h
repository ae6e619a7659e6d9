// The reading of requests and the writing of replies that is the same on every shard.
#pragma once

#include <functional>
#include <optional>
#include <set>
#include <string>

#include "model/bundle.h"
#include "model/store.h"
#include "server/call.h"

namespace gradpool::server {

// The variables that a read wants, or with no value all of them.
using Names = std::optional<std::set<std::string>>;

template <typename Request>
Names NamesOf(const Request& request) {
  if (!request.only_named()) return std::nullopt;
  return Names(std::in_place, request.names().begin(), request.names().end());
}

absl::StatusOr<Bundle> DecodeBundle(const v1::PushRequest& request, wire::PayloadReader& payload);
absl::StatusOr<Parameters::Export> DecodeExport(const v1::ExportRowsRequest& request,
                                                const ModelChecks& checks);

void FillPull(Reading& reading, const Names& names, wire::PayloadWriter& payload,
              v1::PullResponse& response);
void FillLookup(const LookupResult& result, Reply& reply);
void FillGradient(const TakenGradient& gradient, Reply& reply);
void FillRows(Charged<TableRows>& rows, Reply& reply);
void FillState(Charged<ModelState>& state, Reply& reply);

// A callback that answers with the failure, or with an empty response to the call's method.
std::function<void(const absl::Status&)> AnswerEmpty(const CallPtr& call);

}  // namespace gradpool::server
