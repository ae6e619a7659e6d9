#include "gradpool/client.h"

#include <unistd.h>

#include <array>
#include <cstdio>
#include <cstdlib>
#include <utility>

#include "absl/strings/str_split.h"
#include "base/random.h"
#include "base/status.h"
#include "base/text/text.h"
#include "client/description.h"
#include "client/opening.h"
#include "spec/validation.h"
#include "wire/messages/messages.h"
#include "wire/network/channel.h"

namespace gradpool {
namespace {

using client::Answer;
using client::Connection;
using client::Handle;
using client::Request;

constexpr absl::Duration kConnectTimeout = absl::Seconds(30);

std::string DefaultAddress() {
  const char* given = std::getenv("GRADPOOL_ADDRESS");
  return given != nullptr && *given != '\0' ? given : "127.0.0.1";
}

std::string UniqueWorkerName() {
  std::array<char, 65> host = {};
  if (gethostname(host.data(), host.size() - 1) != 0 || !IsUtf8(host.data())) host = {};
  return absl::StrFormat("%s-%d-%08x", host.data(), getpid(), static_cast<uint32_t>(RandomId()));
}

void WarnOnStderr(const std::string& text) { std::fprintf(stderr, "gradpool: %s\n", text.c_str()); }

absl::StatusOr<std::shared_ptr<Handle>> OpenEitherAccumulator(
    const std::shared_ptr<Connection>& connection, const std::string& name,
    const AccumulatorSpec& spec, bool sparse, const OpenOptions& options) {
  GP_RETURN_IF_ERROR(ValidateName(name, "an accumulator's name"));
  Request request;
  v1::OpenAccumulatorRequest& open = *request.message.mutable_open_accumulator();
  open.set_name(name);
  open.set_must_create(options.if_exists == IfExists::kError);
  wire::Encode(spec, sparse, *open.mutable_spec());
  GP_ASSIGN_OR_RETURN(const Answer answer, connection->Call(std::move(request), options.call));
  const v1::OpenAccumulatorResponse& opened = answer.message.open_accumulator();
  return std::make_shared<Handle>(connection, name, opened.created(), opened.incarnation());
}

absl::Status Stop(Connection& connection, bool force, const CallOptions& options) {
  Request request;
  request.message.mutable_stop()->set_force(force);
  GP_ASSIGN_OR_RETURN(const Answer answer, connection.Call(std::move(request), options));
  const std::string& warning = answer.message.stop().warning();
  if (!warning.empty()) connection.options().on_warning(warning);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Client> Connect(const std::string& address, const ClientOptions& options,
                               const CallOptions& call) {
  GP_RETURN_IF_ERROR(wire::CheckNotForked());
  std::vector<wire::Address> parsed;
  const std::string list = address.empty() ? DefaultAddress() : address;
  for (const std::string& one :
       std::vector<std::string>(absl::StrSplit(list, ',', absl::SkipWhitespace()))) {
    GP_ASSIGN_OR_RETURN(parsed.emplace_back(), wire::Address::Parse(one));
  }
  if (parsed.empty()) return wire::Address::Parse("").status();
  ClientOptions complete = options;
  if (complete.worker.empty()) complete.worker = UniqueWorkerName();
  if (!complete.on_warning) complete.on_warning = WarnOnStderr;
  if (!complete.on_notice) complete.on_notice = WarnOnStderr;
  GP_RETURN_IF_ERROR(ValidateName(complete.worker, "a worker's name"));

  const absl::Duration timeout = call.timeout.value_or(std::min(options.timeout, kConnectTimeout));
  GP_ASSIGN_OR_RETURN(auto connection,
                      Connection::Open(parsed, std::move(complete), {timeout, call.interrupted}));
  return Client(std::move(connection));
}

Client::Client(std::shared_ptr<Connection> connection) : connection_(std::move(connection)) {}

const std::string& Client::address() const { return connection_->address(); }
const std::string& Client::worker() const { return connection_->options().worker; }
Transport Client::transport() const { return connection_->transport(); }

absl::StatusOr<Accumulator> Client::OpenAccumulator(const std::string& name,
                                                    const AccumulatorSpec& spec,
                                                    const OpenOptions& options) const {
  GP_ASSIGN_OR_RETURN(auto handle,
                      OpenEitherAccumulator(connection_, name, spec, /*sparse=*/false, options));
  return Accumulator(std::move(handle));
}

absl::StatusOr<SparseAccumulator> Client::OpenSparseAccumulator(const std::string& name,
                                                                const AccumulatorSpec& spec,
                                                                const OpenOptions& options) const {
  GP_ASSIGN_OR_RETURN(auto handle,
                      OpenEitherAccumulator(connection_, name, spec, /*sparse=*/true, options));
  return SparseAccumulator(std::move(handle));
}

absl::StatusOr<Model> Client::OpenModel(const std::string& name, const ModelSpec& spec,
                                        const OpenOptions& options) const {
  GP_ASSIGN_OR_RETURN(auto handle, client::OpenModel(connection_, name, &spec, options));
  return Model(std::move(handle));
}

absl::StatusOr<Model> Client::JoinModel(const std::string& name, const CallOptions& options) const {
  GP_ASSIGN_OR_RETURN(auto handle,
                      client::OpenModel(connection_, name, nullptr, {.call = options}));
  return Model(std::move(handle));
}

absl::Status Client::Delete(const std::string& name, const CallOptions& options) const {
  GP_RETURN_IF_ERROR(ValidateName(name, "the name to delete"));
  Request request;
  request.message.mutable_delete_()->set_name(name);
  return connection_->Call(std::move(request), options).status();
}

absl::StatusOr<ServerInfo> Client::Info(const CallOptions& options) const {
  return client::DescribeServer(*connection_, options);
}

absl::StatusOr<CheckpointInfo> Client::Checkpoint(const std::string& tag,
                                                  const CallOptions& options) const {
  return client::Checkpoint(*connection_, tag, options);
}

absl::StatusOr<std::vector<CheckpointInfo>> Client::ListCheckpoints(
    const CallOptions& options) const {
  Request request;
  request.message.mutable_list_checkpoints();
  GP_ASSIGN_OR_RETURN(const Answer answer, connection_->Call(std::move(request), options));
  std::vector<CheckpointInfo> all;
  for (const auto& one : answer.message.list_checkpoints().checkpoints())
    all.push_back(wire::Decode(one));
  return all;
}

absl::StatusOr<CheckpointInfo> Client::Restore(const std::string& name,
                                               const RestoreOptions& options) const {
  GP_RETURN_IF_ERROR(ValidateName(name, "the name to restore"));
  if (!options.tag.empty()) GP_RETURN_IF_ERROR(ValidateName(options.tag, "a checkpoint's tag"));
  Request request;
  v1::RestoreRequest& restore = *request.message.mutable_restore();
  restore.set_name(name);
  if (options.checkpoint) restore.set_checkpoint(*options.checkpoint);
  restore.set_tag(options.tag);
  GP_ASSIGN_OR_RETURN(const Answer answer, connection_->Call(std::move(request), options.call));
  return wire::Decode(answer.message.restore().checkpoint());
}

absl::Status Client::StopServer(const CallOptions& options) const {
  return Stop(*connection_, /*force=*/false, options);
}

absl::Status Client::ForceStopServer(const CallOptions& options) const {
  return Stop(*connection_, /*force=*/true, options);
}

void Client::Close() const { connection_->Close(); }

}  // namespace gradpool
