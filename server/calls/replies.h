// The reading of requests and the writing of replies that is the same on every shard.
#pragma once

#include <functional>
#include <optional>
#include <set>
#include <string>

#include "model/engine/bundle.h"
#include "model/engine/store.h"
#include "server/calls/call.h"

namespace gradpool::server {

// InvalidArgument unless `round_to` is left out or has 16 bits.
absl::StatusOr<wire::Rounding> DecodeRounding(v1::DataType round_to);

// Which variables a read wants, and in what form.
struct Wanted {
  // From a PullRequest or a StepRequest.
  template <typename Request>
  static absl::StatusOr<Wanted> Decode(const Request& request, const ModelSpec& spec) {
    Wanted wanted = {.as_list = request.as_list()};
    if (request.only_named()) wanted.names.emplace(request.names().begin(), request.names().end());
    GP_ASSIGN_OR_RETURN(wanted.rounding, DecodeRounding(request.round_to()));
    if (wanted.rounding) wanted.exact = spec.buffers;
    return wanted;
  }

  std::optional<std::set<std::string>> names;  // With no value, all of them.
  bool as_list = false;
  wire::Rounding rounding;
  std::map<std::string, BufferRule> exact;
};

absl::StatusOr<Bundle> DecodeBundle(const v1::PushRequest& request, wire::PayloadReader& payload);
absl::StatusOr<VariableEdit> DecodeEdit(const v1::EditRequest& request,
                                        wire::PayloadReader& payload);
absl::StatusOr<Parameters::Export> DecodeExport(const v1::ExportRowsRequest& request,
                                                const ModelChecks& checks);

void FillPull(Reading& reading, const Wanted& wanted, wire::PayloadWriter& payload,
              v1::PullResponse& response);
void FillLookup(const LookupResult& result, wire::Rounding rounding, Reply& reply);
void FillGradient(const TakenGradient& gradient, Reply& reply);
void FillRows(Charged<TableRows>& rows, Reply& reply);
void FillState(Charged<ModelState>& state, Reply& reply);

// A callback that answers with the failure, or with an empty response to the call's method.
std::function<void(const absl::Status&)> AnswerEmpty(const CallPtr& call);

}  // namespace gradpool::server
