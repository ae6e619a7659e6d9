#include "server/options.h"

#include <algorithm>
#include <set>
#include <string>

#include "absl/strings/match.h"
#include "base/status.h"
#include "base/text/text.h"
#include "server/network/etcd.h"
#include "spec/placement.h"
#include "spec/validation.h"
#include "wire/network/address.h"

namespace gradpool::server {
namespace {

absl::Status ValidateEtcd(const ServerOptions& options) {
  if (!options.shards.empty())
    return InvalidArgument(
        "with --etcd the shards find each other; give --shard-count, not --shards");
  if (options.cluster.empty())
    return InvalidArgument("--etcd needs --cluster, a name that this job's daemons share");
  GP_RETURN_IF_ERROR(ValidateName(options.cluster, "--cluster"));
  if (absl::StrContains(options.cluster, '/'))
    return InvalidArgument("--cluster is %s, and must have no slash", Quote(options.cluster));
  if (options.shard_count > kMaxShards || options.shard < 0 ||
      options.shard >= options.shard_count) {
    return InvalidArgument("--shard is %d and --shard-count is %d; shards count from 0, up to %d",
                           options.shard, options.shard_count, kMaxShards);
  }
  for (const std::string& listed : options.etcd) {
    const absl::StatusOr<wire::Address> address = ParseEtcdAddress(listed);
    GP_RETURN_IF_ERROR(WithContext(address.status(), "--etcd"));
    if (!options.etcd_ca.empty()) continue;
    if (absl::StartsWith(listed, "https://"))
      return InvalidArgument("--etcd lists %s, which needs --etcd-ca", Quote(listed));
    if (options.etcd_user.empty() || options.insecure || address->IsLoopback()) continue;
    return InvalidArgument(
        "--etcd lists %s, to which the password would go in plain text; give --etcd-ca, or pass "
        "--insecure",
        address->ToString());
  }
  if (options.advertise.empty()) return absl::OkStatus();
  const absl::StatusOr<wire::Address> advertised = wire::Address::Parse(options.advertise);
  if (!advertised.ok() || advertised->port != 0)
    return WithContext(advertised.status(), "--advertise");
  return InvalidArgument(
      "--advertise needs the real port; leave it out to have the one that is bound");
}

absl::Status ValidateShards(const ServerOptions& options) {
  if (!options.etcd.empty()) return ValidateEtcd(options);
  if (options.shard_count != 1) return InvalidArgument("--shard-count needs --etcd");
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
  const std::string etcd = options.etcd.empty() ? "" : options.etcd.front();
  const struct {
    const std::string& given;
    const std::string& needed;
    const char* message;
  } kPairs[] = {
      {options.tls_cert, options.tls_key, "--tls-cert needs --tls-key"},
      {options.tls_key, options.tls_cert, "--tls-key needs --tls-cert"},
      {options.tls_client_ca, options.tls_cert, "--tls-client-ca needs --tls-cert and --tls-key"},
      {options.tls_ca, options.tls_cert, "--tls-ca needs --tls-cert and --tls-key"},
      {options.cluster, etcd, "--cluster needs --etcd"},
      {options.advertise, etcd, "--advertise needs --etcd"},
      {options.etcd_ca, etcd, "--etcd-ca needs --etcd"},
      {options.etcd_user, etcd, "--etcd-user needs --etcd"},
      {options.etcd_cert, options.etcd_key, "--etcd-cert needs --etcd-key"},
      {options.etcd_key, options.etcd_cert, "--etcd-key needs --etcd-cert"},
      {options.etcd_cert, options.etcd_ca, "--etcd-cert needs --etcd-ca"},
      {options.etcd_user, options.etcd_password_file, "--etcd-user needs --etcd-password-file"},
      {options.etcd_password_file, options.etcd_user, "--etcd-password-file needs --etcd-user"},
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
