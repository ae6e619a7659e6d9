#include "server/registry.h"

#include "base/overloaded.h"
#include "base/retry.h"
#include "base/text/text.h"
#include "spec/validation.h"

namespace gradpool::server {
namespace {

// Listing names costs time for each, and is no help among many.
constexpr size_t kMostToList = 100;

bool IsSameCall(const CallId& call, const CallId& other) {
  return call.lane != 0 && call.lane == other.lane && call.sequence == other.sequence;
}

void Abandon(const Hosted& hosted, const absl::Status& reason) {
  if (const auto model = AsModel(hosted); model.ok()) return (*model)->Abandon(reason);
  std::visit([&](const auto& object) { object->Close(reason); }, hosted);
}

}  // namespace

const char* KindOf(const Hosted& hosted) {
  constexpr const char* kKinds[] = {"a dense accumulator", "a sparse accumulator", "a model"};
  return kKinds[hosted.index()];
}

uint64_t IdentityOf(const Hosted& hosted) {
  return std::visit(
      Overloaded{[](const std::shared_ptr<HostedModel>& it) { return it->identity(); },
                 [](const auto& accumulator) { return accumulator->incarnation(); }},
      hosted);
}

absl::StatusOr<std::shared_ptr<HostedModel>> AsModel(const Hosted& hosted) {
  if (const auto* model = std::get_if<std::shared_ptr<HostedModel>>(&hosted)) return *model;
  return InvalidArgument("this name belongs to %s, not to a model", KindOf(hosted));
}

absl::Status Registry::status() const {
  MutexLock lock(mu_);
  return StatusLocked();
}

absl::Status Registry::NotFound() const {
  return Failure(absl::StatusCode::kNotFound, "nothing on this server has this name; it holds %s",
                 entries_.size() > kMostToList ? absl::StrFormat("%d others", entries_.size())
                                               : QuoteKeys(entries_));
}

absl::StatusOr<Hosted> Registry::Find(const std::string& name) const {
  MutexLock lock(mu_);
  GP_RETURN_IF_ERROR(StatusLocked());
  const auto found = entries_.find(name);
  if (found == entries_.end()) return NotFound();
  return found->second.hosted;
}

absl::StatusOr<std::shared_ptr<HostedModel>> Registry::FindModel(const std::string& name) const {
  GP_ASSIGN_OR_RETURN(const Hosted hosted, Find(name));
  return AsModel(hosted);
}

Objects Registry::All() const {
  Objects all;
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
    GP_RETURN_IF_ERROR(StatusLocked());
    if (const auto found = entries_.find(name); found != entries_.end()) {
      return Opened{found->second.hosted, IsSameCall(call, found->second.creator)};
    }
    if (std::ssize(entries_) >= max_objects_) {
      return Failure(
          absl::StatusCode::kResourceExhausted,
          "the server holds %d models and accumulators, which is its limit (--max-objects)",
          entries_.size());
    }
  }
  GP_ASSIGN_OR_RETURN(const std::optional<Hosted> hosted, create());
  if (!hosted) return std::nullopt;
  MutexLock lock(mu_);
  entries_.emplace(name, Entry{*hosted, call});
  return Opened{*hosted, /*created=*/true};
}

absl::Status Registry::Delete(const std::string& name, const CallId& call,
                              absl::FunctionRef<void(const Hosted&)> announce) {
  decltype(entries_)::node_type deleted;
  absl::Status status;
  {
    MutexLock lock(mu_);
    GP_RETURN_IF_ERROR(StatusLocked());
    status = answers_.deletions.Once(call, clock_.Now(), [&] {
      mu_.AssertHeld();
      deleted = entries_.extract(name);
      if (deleted) announce(deleted.mapped().hosted);
      return deleted ? absl::OkStatus() : NotFound();
    });
  }
  if (deleted) Abandon(deleted.mapped().hosted, absl::NotFoundError("it has been deleted"));
  return status;
}

void Registry::DeleteModel(const std::string& name, uint64_t identity) {
  const auto model = FindModel(name);
  if (model.ok() && (*model)->identity() == identity) Delete(name, {}).IgnoreError();
}

std::optional<int64_t> Registry::SourceOf(const CallId& call) {
  MutexLock lock(mu_);
  const int64_t* source = answers_.sources.Find(call, clock_.Now()).value_or(nullptr);
  return source != nullptr ? std::optional(*source) : std::nullopt;
}

bool Registry::WasPutBy(const std::string& name, const CallId& call) const {
  MutexLock lock(mu_);
  return entries_.contains(name) && IsSameCall(call, entries_.at(name).creator);
}

absl::Status Registry::Replace(const std::string& name, const Entry& entry,
                               absl::FunctionRef<absl::Status()> announce) {
  std::visit([](const auto& object) { object->Reopen(); }, entry.hosted);
  decltype(entries_)::node_type replaced;
  {
    MutexLock no_creation(creating_);
    GP_RETURN_IF_ERROR(announce());
    MutexLock lock(mu_);
    replaced = entries_.extract(name);
    entries_.emplace(name, entry);
  }
  if (replaced)
    Abandon(replaced.mapped().hosted, Retryable(absl::UnavailableError("it is being restored")));
  return absl::OkStatus();
}

void Registry::Refuse(const absl::Status& reason) {
  MutexLock lock(mu_);
  closed_.Update(reason);
}

void Registry::Close(const absl::Status& reason) {
  {
    MutexLock no_creation(creating_);
    MutexLock lock(mu_);
    closed_ = reason;
  }
  for (const auto& [name, hosted] : All()) {
    std::visit([&](const auto& object) { object->Close(reason); }, hosted);
  }
}

void Registry::Clear(const absl::Status& reason) { Drop(&Registry::closed_, reason); }
void Registry::Pause(const absl::Status& reason) { Drop(&Registry::paused_, reason); }

bool Registry::is_paused() const {
  MutexLock lock(mu_);
  return !paused_.ok();
}

void Registry::Resume(Entries entries, Answers answers) {
  MutexLock no_closing(creating_);
  const absl::Status closed = [this] {
    MutexLock lock(mu_);
    return closed_;
  }();
  // No call waits on them yet, so this runs no callback.
  for (const auto& [name, entry] : entries) {
    if (!closed.ok()) std::visit([&](const auto& object) { object->Close(closed); }, entry.hosted);
  }
  MutexLock lock(mu_);
  entries_ = std::move(entries);
  answers_ = std::move(answers);
  paused_ = absl::OkStatus();
}

void Registry::Drop(absl::Status Registry::* why, const absl::Status& reason) {
  decltype(entries_) dropped;
  {
    MutexLock no_creation(creating_);
    MutexLock lock(mu_);
    this->*why = reason;
    dropped.swap(entries_);
  }
  for (const auto& [name, entry] : dropped) Abandon(entry.hosted, reason);
}

void Registry::Reopen(const Objects& objects) {
  for (const auto& [name, hosted] : objects)
    std::visit([](const auto& object) { object->Reopen(); }, hosted);
  MutexLock lock(mu_);
  for (const auto& [name, hosted] : objects) entries_.emplace(name, Entry{hosted});
  closed_ = absl::OkStatus();
}

}  // namespace gradpool::server
