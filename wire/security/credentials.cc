#include "wire/security/credentials.h"

#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "base/status.h"
#include "base/system/text_file.h"
#include "base/text/characters.h"

namespace gradpool::wire {
namespace {

using Paths = std::set<std::string>;
using Secrets = Credentials::Secrets;
using Sources = Credentials::Sources;

// Well within what gRPC allows for all of a call's metadata.
constexpr size_t kMaxTokenBytes = 4096;

absl::StatusOr<std::string> ParseToken(std::string text, const std::string& what) {
  absl::StripAsciiWhitespace(&text);
  if (text.empty()) return FailedPrecondition("%s is empty", what);
  if (text.size() > kMaxTokenBytes || !std::ranges::all_of(text, absl::ascii_isgraph)) {
    return InvalidArgument("%s must be one word of at most %d ASCII characters", what,
                           kMaxTokenBytes);
  }
  return text;
}

absl::StatusOr<std::string> ReadPem(const std::string& path) {
  // The error about a missing file would show the key.
  if (absl::StrContains(path, "-----BEGIN")) {
    return InvalidArgument("PEM text was given where the path of a file belongs");
  }
  GP_ASSIGN_OR_RETURN(const std::string text, ReadTextFile(path));
  return text + "\n";
}

// What `read` makes of a file, or else what is `held` of one that cannot be read again.
template <typename Read>
absl::StatusOr<std::string> Latest(const Paths& plain, const std::string& path,
                                   const std::string& held, Read read) {
  if (path.empty() || (!held.empty() && !plain.contains(path))) return held;
  return read(path);
}

absl::Status LoadTokens(const Sources& sources, const Paths& plain, Secrets& secrets) {
  if (sources.token.empty() && sources.token_file.empty()) return absl::OkStatus();
  // Each by itself, so that a leaked token can be replaced whatever has become of the other.
  const absl::StatusOr<std::string> full =
      sources.token.empty() ? Latest(plain, sources.token_file, secrets.token, ReadToken)
                            : ParseToken(sources.token, "the token");
  const absl::StatusOr<std::string> read =
      Latest(plain, sources.read_token_file, secrets.read_token, ReadToken);
  std::string token = full.value_or(secrets.token);
  std::string read_token = read.value_or(secrets.read_token);
  if (!token.empty() && token == read_token) {
    return InvalidArgument("%s and %s hold the same token, so a reader could write",
                           Printable(sources.token_file), Printable(sources.read_token_file));
  }
  secrets.token = std::move(token);
  secrets.read_token = std::move(read_token);
  return full.ok() ? WithContext(read.status(), "--read-token-file") : full.status();
}

absl::Status LoadIdentity(const Sources& sources, const Paths& plain, Pems& pems) {
  if (sources.cert_file.empty()) return absl::OkStatus();
  GP_ASSIGN_OR_RETURN(std::string cert, Latest(plain, sources.cert_file, pems.cert, ReadPem));
  GP_ASSIGN_OR_RETURN(std::string key, Latest(plain, sources.key_file, pems.key, ReadPem));
  if (cert == pems.cert && key == pems.key) return absl::OkStatus();
  GP_RETURN_IF_ERROR(
      WithContext(LoadPems({cert, key}).status(),
                  absl::StrFormat("cannot use the certificate %s with the key %s",
                                  Printable(sources.cert_file), Printable(sources.key_file))));
  pems.cert = std::move(cert);
  pems.key = std::move(key);
  return absl::OkStatus();
}

absl::Status LoadAuthority(const std::string& path, const Paths& plain, std::string& pem) {
  GP_ASSIGN_OR_RETURN(std::string text, Latest(plain, path, pem, ReadPem));
  if (text == pem) return absl::OkStatus();
  GP_RETURN_IF_ERROR(WithContext(LoadPems({.ca = text}).status(), "cannot use " + Printable(path)));
  pem = std::move(text);
  return absl::OkStatus();
}

Paths PlainFiles(const Sources& sources) {
  Paths plain;
  for (const std::string& path : {sources.token_file, sources.read_token_file, sources.cert_file,
                                  sources.key_file, sources.ca_file, sources.client_ca_file}) {
    struct stat found = {};
    if (stat(path.c_str(), &found) == 0 && S_ISREG(found.st_mode)) plain.insert(path);
  }
  return plain;
}

}  // namespace

absl::StatusOr<std::string> ReadToken(const std::string& path) {
  if (struct stat found = {}; stat(path.c_str(), &found) != 0) {
    const std::string cause = std::strerror(errno);
    const std::string folder = std::filesystem::path(path).parent_path();
    return FailedPrecondition(
        "cannot read a token file%s: %s. Its name is not shown, as it may be the token itself",
        stat(folder.c_str(), &found) == 0 ? " in " + Printable(folder) : "", cause);
  }
  GP_ASSIGN_OR_RETURN(std::string text, ReadTextFile(path));
  return ParseToken(std::move(text), "the token file " + Printable(path));
}

absl::StatusOr<std::shared_ptr<Credentials>> Credentials::Open(Sources sources) {
  std::shared_ptr<Credentials> credentials(new Credentials(std::move(sources)));
  GP_RETURN_IF_ERROR(credentials->Load());
  return credentials;
}

Credentials::Credentials(Sources sources)
    : sources_(std::move(sources)), plain_files_(PlainFiles(sources_)) {}

std::shared_ptr<const Secrets> Credentials::secrets() const {
  MutexLock lock(mu_);
  return secrets_;
}

absl::Status Credentials::Reload() { return can_change() ? Load() : absl::OkStatus(); }

absl::Status Credentials::Load() {
  MutexLock one_at_a_time(loading_);
  auto next = std::make_shared<Secrets>(*secrets());
  absl::Status status = LoadTokens(sources_, plain_files_, *next);
  status.Update(LoadIdentity(sources_, plain_files_, next->pems));
  status.Update(LoadAuthority(sources_.ca_file, plain_files_, next->pems.ca));
  status.Update(LoadAuthority(sources_.client_ca_file, plain_files_, next->pems.client_ca));
  MutexLock lock(mu_);
  secrets_ = std::move(next);
  return status;
}

}  // namespace gradpool::wire
