#include "server/registry.h"

#include "base/text.h"
#include "spec/validation.h"

namespace gradpool::server {
namespace {

void CloseHosted(const Hosted& hosted, const absl::Status& reason) {
  std::visit([&](const auto& object) { object->Close(reason); }, hosted);
}

}  // namespace

const char* KindOf(const Hosted& hosted) {
  constexpr const char* kKinds[] = {"a dense accumulator", "a sparse accumulator", "a model"};
  return kKinds[hosted.index()];
}

absl::Status Registry::NotFound() const {
  return Failure(absl::StatusCode::kNotFound, "nothing on this server has this name; it holds %s",
                 QuoteKeys(entries_));
}

absl::StatusOr<Hosted> Registry::Find(const std::string& name) const {
  MutexLock lock(mu_);
  GP_RETURN_IF_ERROR(closed_);
  const auto found = entries_.find(name);
  if (found == entries_.end()) return NotFound();
  return found->second.hosted;
}

absl::StatusOr<std::shared_ptr<HostedModel>> Registry::FindModel(const std::string& name) const {
  GP_ASSIGN_OR_RETURN(Hosted hosted, Find(name));
  if (auto* model = std::get_if<std::shared_ptr<HostedModel>>(&hosted)) return std::move(*model);
  return InvalidArgument("this name belongs to %s, not to a model", KindOf(hosted));
}

std::map<std::string, Hosted> Registry::All() const {
  std::map<std::string, Hosted> all;
  MutexLock lock(mu_);
  for (const auto& [name, entry] : entries_) all.emplace(name, entry.hosted);
  return all;
}

absl::StatusOr<std::optional<Registry::Opened>> Registry::Open(
    const std::string& name, const CallId& call,
    absl::FunctionRef<absl::StatusOr<std::optional<Hosted>>()> create) {
  GP_RETURN_IF_ERROR(ValidateName(name, "the name"));
  MutexLock one_at_a_time(creating_);
  {
    MutexLock lock(mu_);
    GP_RETURN_IF_ERROR(closed_);
    if (const auto found = entries_.find(name); found != entries_.end()) {
      const CallId& creator = found->second.creator;
      return Opened{found->second.hosted, call.lane != 0 && creator.lane == call.lane &&
                                              creator.sequence == call.sequence};
    }
  }
  GP_ASSIGN_OR_RETURN(const std::optional<Hosted> hosted, create());
  if (!hosted) return std::nullopt;
  MutexLock lock(mu_);
  GP_RETURN_IF_ERROR(closed_);
  entries_.emplace(name, Entry{*hosted, call});
  return Opened{*hosted, /*created=*/true};
}

absl::Status Registry::Delete(const std::string& name, const CallId& call) {
  decltype(entries_)::node_type deleted;
  absl::Status status;
  {
    MutexLock lock(mu_);
    GP_RETURN_IF_ERROR(closed_);
    status = deletions_.Once(call, clock_.Now(), [&] {
      mu_.AssertHeld();
      deleted = entries_.extract(name);
      return deleted ? absl::OkStatus() : NotFound();
    });
  }
  if (deleted) CloseHosted(deleted.mapped().hosted, absl::NotFoundError("it has been deleted"));
  return status;
}

void Registry::Close(const absl::Status& reason) {
  {
    MutexLock lock(mu_);
    closed_ = reason;
  }
  for (const auto& [name, hosted] : All()) CloseHosted(hosted, reason);
}

}  // namespace gradpool::server
