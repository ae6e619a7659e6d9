// How a command reaches a running daemon.
#pragma once

#include <functional>
#include <string>

#include "absl/time/time.h"
#include "cli/parsing/command.h"
#include "gradpool/client.h"

namespace gradpool::cli {

struct Daemon {
  std::string address;  // If empty, the default one.
  std::string token_file;
  // Its timeout is for each call. A command that needs another sets it before AddDaemonFlags.
  ClientOptions client = {.timeout = absl::Seconds(10)};
};

// Adds the optional argument ADDRESS, after the command's own, with --timeout and the flags for
// credentials. `daemon` must outlive `command`.
void AddDaemonFlags(Command& command, Daemon& daemon);

// --ca-file, --cert-file and --key-file alone.
void AddCertificateFlags(Command& command, ClientOptions& client);

// A person is waiting, so a daemon that is not there is reported soon.
absl::StatusOr<Client> ConnectBriefly(const Daemon& daemon, std::function<bool()> interrupted = {});

}  // namespace gradpool::cli
