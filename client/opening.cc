#include "client/opening.h"

#include <utility>
#include <vector>

#include "absl/strings/str_join.h"
#include "base/random.h"
#include "base/status.h"
#include "base/text/text.h"
#include "client/split_call.h"
#include "spec/validation.h"
#include "wire/messages/messages.h"

namespace gradpool::client {
namespace {

// What the server has set aside for a model that is about to be created.
struct Prepared {
  uint64_t id = 0;
  WarmStart report;
  ModelState moving;  // The variables that change shards, and so pass through this client.
};

absl::StatusOr<Prepared> PrepareWarmStart(const std::shared_ptr<Connection>& connection,
                                          const ModelSpec& spec, const OpenOptions& options) {
  GP_ASSIGN_OR_RETURN(const auto source,
                      OpenModel(connection, options.warm_start, nullptr, {.call = options.call}));
  Prepared prepared = {.id = RandomId()};
  Request request;
  v1::PrepareWarmStartRequest& prepare = *request.message.mutable_prepare_warm_start();
  prepare.set_name(source->name);
  prepare.set_id(prepared.id);
  wire::Encode(spec, nullptr, *prepare.mutable_spec());
  GP_ASSIGN_OR_RETURN(auto answers, SendToAll(*source, std::move(request), options.call));
  GP_ASSIGN_OR_RETURN(prepared.moving, Gather<ModelState>(*source, answers, [](Answer& answer) {
                        return wire::Decode(answer.message.prepare_warm_start().moving(),
                                            answer.payload);
                      }));
  const v1::PrepareWarmStartResponse& first = answers.front().message.prepare_warm_start();
  prepared.report = {source->name,
                     prepared.moving.step,
                     {first.copied().begin(), first.copied().end()},
                     wire::Decode(first.not_copied())};
  return prepared;
}

absl::StatusOr<v1::OpenModelResponse> SendOpen(Connection& connection, const std::string& name,
                                               const ModelSpec* spec, const Prepared& warm,
                                               const OpenOptions& options) {
  Splitter::Shares<ModelState> shares;
  if (spec != nullptr && connection.num_shards() > 1) {
    ModelState initial = warm.moving;
    initial.variables.insert(spec->variables.begin(), spec->variables.end());
    shares = Splitter(*spec, connection.num_shards()).Split(initial);
  }
  const auto fill = [&](const ModelState& share, Request& request) {
    v1::OpenModelRequest& open = *request.message.mutable_open_model();
    open.set_name(name);
    open.set_must_create(options.if_exists == IfExists::kError);
    open.set_update(options.if_exists == IfExists::kUpdate);
    open.set_worker(connection.options().worker);
    open.set_warm_start(warm.id);
    if (spec != nullptr)
      wire::Encode(*spec, shares ? nullptr : &request.payload, *open.mutable_spec());
    request.payload.Put(share.variables, *open.mutable_pieces());
    wire::Encode(share.optimizer_state, request.payload, *open.mutable_optimizer_state());
  };
  GP_ASSIGN_OR_RETURN(const auto answers,
                      SendShares(connection, ModelState(), shares, options.call, fill));
  return answers.front().message.open_model();
}

// Fills in `warm` unless the model exists, whose source may then be long gone.
absl::StatusOr<v1::OpenModelResponse> SendWarmOpen(const std::shared_ptr<Connection>& connection,
                                                   const std::string& name, const ModelSpec& spec,
                                                   const OpenOptions& options, Prepared& warm) {
  // A restart or a failover between the two calls loses what was set aside.
  constexpr int kMostAttempts = 5;
  for (int attempt = 1;; ++attempt) {
    warm = {};
    const absl::Status exists =
        SendOpen(*connection, name, nullptr, {}, {.call = options.call}).status();
    if (absl::IsNotFound(exists)) {
      absl::StatusOr<Prepared> prepared = PrepareWarmStart(connection, spec, options);
      GP_RETURN_IF_ERROR(WithContext(prepared.status(), "the warm start of model " + Quote(name)));
      warm = *std::move(prepared);
    } else {
      GP_RETURN_IF_ERROR(exists);
    }
    auto opened = SendOpen(*connection, name, &spec, warm, options);
    if (!absl::IsAborted(opened.status()) || attempt == kMostAttempts) return opened;
  }
}

std::string InWords(const WarmStart& report) {
  constexpr size_t kShown = 6;
  std::vector<std::string> left;
  for (const auto& [name, reason] : report.not_copied) {
    if (left.size() < kShown) left.push_back(absl::StrFormat("%s (%s)", Quote(name), reason));
  }
  if (report.not_copied.size() > kShown)
    left.push_back(absl::StrFormat("and %d more", report.not_copied.size() - kShown));
  return absl::StrFormat("starts with %d variables and tables of %s, from its step %d%s%s",
                         report.copied.size(), Quote(report.source), report.step,
                         left.empty() ? "" : ". Not copied: ", absl::StrJoin(left, ", "));
}

// A pull is served only once every shard has copied its rows.
absl::Status FinishWarmStart(Handle& handle, WarmStart report, const CallOptions& options) {
  Request request;
  request.message.mutable_pull()->set_name(handle.name);
  request.message.mutable_pull()->set_only_named(true);
  GP_RETURN_IF_ERROR(SendToAll(handle, std::move(request), options).status());
  const ClientOptions& client = handle.connection->options();
  (report.copied.empty() ? client.on_warning : client.on_notice)(
      absl::StrFormat("model %s %s", Quote(handle.name), InWords(report)));
  handle.warm_start = std::move(report);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::shared_ptr<Handle>> OpenModel(const std::shared_ptr<Connection>& connection,
                                                  const std::string& name, const ModelSpec* spec,
                                                  const OpenOptions& options) {
  GP_RETURN_IF_ERROR(ValidateName(name, "a model's name"));
  const std::string subject = "model " + Quote(name);
  if (spec != nullptr) GP_RETURN_IF_ERROR(WithContext(Validate(*spec), subject));
  Prepared warm;
  GP_ASSIGN_OR_RETURN(const v1::OpenModelResponse opened,
                      spec != nullptr && !options.warm_start.empty()
                          ? SendWarmOpen(connection, name, *spec, options, warm)
                          : SendOpen(*connection, name, spec, warm, options));
  GP_ASSIGN_OR_RETURN(ModelSpec stored, wire::Decode(opened.spec(), nullptr));
  for (const std::string& warning : opened.warnings()) {
    connection->options().on_warning(absl::StrFormat("%s: %s", subject, warning));
  }
  if (spec != nullptr && opened.step() > 0) {
    connection->options().on_notice(
        absl::StrFormat("%s exists, so this worker resumes it at step %d", subject, opened.step()));
  }
  const int shards = connection->num_shards();
  auto splitter = shards > 1 ? std::make_shared<const Splitter>(stored, shards) : nullptr;
  auto handle = std::make_shared<Handle>(connection, name, opened.created(), opened.incarnation(),
                                         std::move(stored), std::move(splitter), opened.origin(),
                                         opened.step(), connection->Attend(name));
  handle->sum.has_target = handle->spec.settings.target_weight.has_value();
  connection->Register(handle);
  if (warm.id != 0 && opened.created())
    GP_RETURN_IF_ERROR(FinishWarmStart(*handle, std::move(warm.report), options.call));
  return handle;
}

}  // namespace gradpool::client
