#include "server/options.h"

#include <algorithm>
#include <set>
#include <string>

#include "base/status.h"
#include "spec/placement.h"
#include "wire/network/address.h"

namespace gradpool::server {
namespace {

absl::Status ValidateShards(const ServerOptions& options) {
  const int count = static_cast<int>(options.shards.size());
  if (count > kMaxShards)
    return InvalidArgument("--shards lists %d, and the most is %d", count, kMaxShards);
  if (options.shard < 0 || options.shard >= std::max(count, 1)) {
    return InvalidArgument("--shard is %d, but --shards lists %d addresses, and they count from 0",
                           options.shard, count);
  }
  std::set<std::string> seen;
  for (const std::string& listed : options.shards) {
    const absl::StatusOr<wire::Address> address = wire::Address::Parse(listed);
    GP_RETURN_IF_ERROR(WithContext(address.status(), "--shards"));
    if (address->port == 0)
      return InvalidArgument("--shards lists %s, and needs the real port", address->ToString());
    if (!seen.insert(address->ToString()).second)
      return InvalidArgument("--shards lists %s twice", address->ToString());
  }
  return absl::OkStatus();
}

absl::Status ValidateSecurity(const ServerOptions& options, const wire::Address& address) {
  const struct {
    const std::string& given;
    const std::string& needed;
    const char* message;
  } kPairs[] = {
      {options.tls_cert, options.tls_key, "--tls-cert needs --tls-key"},
      {options.tls_key, options.tls_cert, "--tls-key needs --tls-cert"},
      {options.tls_client_ca, options.tls_cert, "--tls-client-ca needs --tls-cert and --tls-key"},
      {options.tls_ca, options.tls_cert, "--tls-ca needs --tls-cert and --tls-key"},
      {options.read_token_file, options.token_file,
       "--read-token-file needs --token-file, or a reader could write by sending no token"},
  };
  for (const auto& pair : kPairs) {
    if (!pair.given.empty() && pair.needed.empty()) return InvalidArgument("%s", pair.message);
  }
  if (options.insecure) return absl::OkStatus();

  const bool has_tls = !options.tls_cert.empty();
  const bool has_token = !options.token_file.empty();
  if (!address.IsLoopback() && !(has_tls && (has_token || !options.tls_client_ca.empty()))) {
    return InvalidArgument(
        "%s is not a loopback address, so it needs TLS (--tls-cert and --tls-key) together with "
        "--token-file or --tls-client-ca. Or pass --insecure, if all who can reach it may read and "
        "change the models",
        address.ToString());
  }
  for (const std::string& shard : options.shards) {
    if (!has_token || has_tls || wire::Address::Parse(shard)->IsLoopback()) continue;
    return InvalidArgument(
        "--shards lists %s, to which the token would go in plain text; give --tls-cert and "
        "--tls-key, or pass --insecure",
        wire::Address::Parse(shard)->ToString());
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status Validate(const ServerOptions& options) {
  GP_ASSIGN_OR_RETURN(const wire::Address address, wire::Address::Parse(options.listen));
  if (options.max_memory == 0) return InvalidArgument("--max-memory is 0; it must be more");
  if (std::min(options.stall_timeout, options.notice_every) <= absl::ZeroDuration()) {
    return InvalidArgument("stall_timeout and notice_every must be more than 0");
  }
  if (options.checkpoint_every <= absl::ZeroDuration())
    return InvalidArgument("--checkpoint-every must be more than 0");
  if (options.keep_checkpoints < 1)
    return InvalidArgument("--keep-checkpoints is %d; it must be 1 or more",
                           options.keep_checkpoints);
  if (options.max_disk == 0) return InvalidArgument("--max-disk is 0; it must be more");
  GP_RETURN_IF_ERROR(ValidateShards(options));
  return ValidateSecurity(options, address);
}

}  // namespace gradpool::server
