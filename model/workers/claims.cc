#include "model/workers/claims.h"

#include <algorithm>
#include <utility>

#include "base/status.h"
#include "base/text/text.h"
#include "spec/validation.h"

namespace gradpool {
namespace {

// About what a node of a tree takes.
constexpr size_t kEntryBytes = 96;
// Whoever holds it, so that a part can always change hands.
constexpr size_t kPartBytes = kEntryBytes + kMaxNameBytes;

size_t BytesOf(const std::string& key) { return kEntryBytes + key.size(); }

size_t BytesOf(const std::map<std::string, Claims::Work>& work) {
  size_t bytes = 0;
  for (const auto& [key, one] : work) bytes += BytesOf(key) + one.unfinished.size() * kPartBytes;
  return bytes;
}

void PutBack(Claims::Work& work, const std::string& worker) {
  for (auto& [part, holder] : work.unfinished) {
    if (holder == worker) holder.clear();
  }
}

}  // namespace

absl::StatusOr<Claims> Claims::From(Claimed claimed, std::map<std::string, Work> work) {
  for (const auto& [key, one] : work) {
    const auto& held = one.unfinished;
    if (one.given_out < 0 || one.given_out > one.parts ||
        (!held.empty() && (held.begin()->first < 0 || held.rbegin()->first >= one.given_out))) {
      return InvalidArgument("the parts of %s that were given out are not among its %d", Quote(key),
                             one.parts);
    }
  }
  Claims claims;
  for (const auto& [key, one] : work) {
    for (const auto& [part, holder] : one.unfinished) claims.restored_holders_.emplace(key, holder);
  }
  claims.bytes_ = BytesOf(work);
  for (const auto& [key, step] : claimed) claims.bytes_ += BytesOf(key);
  claims.claimed_ = std::move(claimed);
  claims.work_ = std::move(work);
  return claims;
}

absl::Status Claims::CheckRoom(const std::string& key, size_t bytes) const {
  if (bytes == 0 || bytes_ + bytes <= kMaxClaimBytes) return absl::OkStatus();
  return Failure(absl::StatusCode::kResourceExhausted,
                 "%s cannot be claimed: a model keeps at most %s of keys and unfinished parts",
                 Quote(key), FormatBytes(kMaxClaimBytes));
}

absl::StatusOr<bool> Claims::Claim(const std::string& key, int64_t step) {
  if (claimed_.contains(key) || tasks_.contains(key)) return false;
  const Claimed claim = {{key, step}};
  GP_RETURN_IF_ERROR(CheckAdd(claim));
  Add(claim);
  return true;
}

absl::Status Claims::CheckAdd(const Claimed& claimed) const {
  size_t bytes = 0;
  for (const auto& [key, step] : claimed) {
    GP_RETURN_IF_ERROR(ValidateName(key, "a claim's key"));
    if (!claimed_.contains(key)) GP_RETURN_IF_ERROR(CheckRoom(key, bytes += BytesOf(key)));
  }
  return absl::OkStatus();
}

void Claims::Add(const Claimed& claimed) {
  for (const auto& claim : claimed) {
    if (claimed_.insert(claim).second) bytes_ += BytesOf(claim.first);
  }
}

absl::StatusOr<std::string> Claims::BeginTask(
    const std::string& key, const std::string& worker,
    absl::FunctionRef<bool(const std::string&)> is_present) {
  if (claimed_.contains(key)) return "";
  if (const auto task = tasks_.find(key); task != tasks_.end()) {
    return is_present(task->second) ? task->second : task->second = worker;
  }
  GP_RETURN_IF_ERROR(ValidateName(key, "a task's key"));
  GP_RETURN_IF_ERROR(CheckRoom(key, BytesOf(key) + kPartBytes));
  bytes_ += BytesOf(key) + kPartBytes;
  return tasks_[key] = worker;
}

absl::Status Claims::FinishTask(const std::string& key, int64_t step) {
  if (const auto task = tasks_.find(key); task != tasks_.end()) AbandonTask(key, task->second);
  return Claim(key, step).status();
}

void Claims::AbandonTask(const std::string& key, const std::string& worker) {
  const auto task = tasks_.find(key);
  if (task == tasks_.end() || task->second != worker) return;
  bytes_ -= BytesOf(key) + kPartBytes;
  tasks_.erase(task);
}

Claims::Claimed Claims::ClaimedAfter(const std::string& worker, int64_t step) const {
  Claimed claimed = claimed_;
  for (const auto& [key, holder] : tasks_) {
    if (holder == worker) claimed.emplace(key, step);
  }
  return claimed;
}

absl::StatusOr<PartClaim> Claims::ClaimPart(
    const std::string& worker, const PartRequest& request,
    absl::FunctionRef<bool(const std::string&)> is_present) {
  if (request.parts < 0) return InvalidArgument("parts is %d; it must be 0 or more", request.parts);
  const auto known = work_.find(request.key);
  if (known == work_.end()) {
    GP_RETURN_IF_ERROR(ValidateName(request.key, "a claim's key"));
  } else if (known->second.parts != request.parts) {
    return InvalidArgument("%s has %d parts, but this call says %d", Quote(request.key),
                           known->second.parts, request.parts);
  }
  for (const int64_t part : request.finished) {
    if (part < 0 || known == work_.end() || part >= known->second.given_out) {
      return InvalidArgument("part %d of %s is reported finished, but was never given out", part,
                             Quote(request.key));
    }
  }

  // Work that has begun can go on at the limit, for a worker that finishes a part makes room.
  const Work none = {.parts = request.parts};
  const Work& before = known == work_.end() ? none : known->second;
  const bool holds_one_more =
      request.wants_another && before.given_out < before.parts &&
      std::ranges::none_of(
          request.finished, [&](int64_t part) { return before.unfinished.contains(part); }) &&
      std::ranges::all_of(
          before.unfinished, [&](const auto& entry) { return is_present(entry.second); });
  const size_t key_bytes = known == work_.end() ? BytesOf(request.key) : 0;
  GP_RETURN_IF_ERROR(CheckRoom(request.key, key_bytes + (holds_one_more ? kPartBytes : 0)));

  bytes_ += key_bytes;
  Work& work = work_[request.key];
  work.parts = request.parts;
  for (const int64_t part : request.finished) bytes_ -= work.unfinished.erase(part) * kPartBytes;
  if (restored_holders_.erase({request.key, worker}) > 0) PutBack(work, worker);
  PartClaim claim;
  if (request.wants_another) {
    const auto abandoned = std::ranges::find_if(
        work.unfinished, [&](const auto& entry) { return !is_present(entry.second); });
    if (abandoned != work.unfinished.end()) {
      claim.part = abandoned->first;
    } else if (work.given_out < work.parts) {
      claim.part = work.given_out++;
      bytes_ += kPartBytes;
    }
    if (claim.part) work.unfinished[*claim.part] = worker;
  }
  claim.unfinished = work.parts - work.given_out + static_cast<int64_t>(work.unfinished.size());
  return claim;
}

void Claims::RollBack(int64_t step) {
  std::erase_if(claimed_, [&](const auto& claim) {
    if (claim.second >= step) bytes_ -= BytesOf(claim.first);
    return claim.second >= step;
  });
  bytes_ -= BytesOf(work_);
  work_.clear();
  restored_holders_.clear();
}

void Claims::Release(const std::string& worker) {
  for (auto& [key, work] : work_) PutBack(work, worker);
  for (auto next = tasks_.begin(); next != tasks_.end();) AbandonTask((next++)->first, worker);
}

}  // namespace gradpool
