#include "cli/commands/daemon.h"

#include <algorithm>
#include <utility>

#include "base/status.h"
#include "cli/parsing/flags.h"
#include "wire/security/credentials.h"

namespace gradpool::cli {
namespace {

constexpr absl::Duration kLongestConnect = absl::Seconds(2);

}  // namespace

void AddDaemonFlags(Command& command, Daemon& daemon) {
  Flag address =
      OptionalArgument(TextFlag("address", "HOST:PORT", daemon.address,
                                "Of any shard (default: $GRADPOOL_ADDRESS, or 127.0.0.1:7411)"));
  address.is_setting = true;
  Flag token_file = FileFlag("token-file", daemon.token_file, "Holds the token to send");
  token_file.rival_variable = "GRADPOOL_TOKEN";

  command.flags.push_back(std::move(address));
  command.flags.push_back(
      DurationFlag("timeout", daemon.client.timeout, "How long to wait for an answer"));
  command.flags.push_back(std::move(token_file));
  AddCertificateFlags(command, daemon.client);
}

void AddCertificateFlags(Command& command, ClientOptions& client) {
  command.flags.insert(
      command.flags.end(),
      {FileFlag("ca-file", client.ca_file, "Use TLS, and trust what this certificate has signed"),
       FileFlag("cert-file", client.cert_file, "The client's certificate, if the daemon asks"),
       FileFlag("key-file", client.key_file, "That certificate's key")});
}

absl::StatusOr<Client> ConnectBriefly(const Daemon& daemon, std::function<bool()> interrupted) {
  ClientOptions options = daemon.client;
  if (!daemon.token_file.empty()) {
    GP_ASSIGN_OR_RETURN(options.token, wire::ReadToken(daemon.token_file));
  }
  return Connect(daemon.address, options,
                 {std::min(options.timeout, kLongestConnect), std::move(interrupted)});
}

}  // namespace gradpool::cli
