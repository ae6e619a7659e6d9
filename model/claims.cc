#include "model/claims.h"

#include <algorithm>
#include <utility>

#include "base/status.h"
#include "base/text.h"
#include "spec/validation.h"

namespace gradpool {
namespace {

void PutBack(Claims::Work& work, const std::string& worker) {
  for (auto& [part, holder] : work.unfinished) {
    if (holder == worker) holder.clear();
  }
}

}  // namespace

absl::StatusOr<Claims> Claims::From(std::set<std::string> claimed,
                                    std::map<std::string, Work> work) {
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
  claims.claimed_ = std::move(claimed);
  claims.work_ = std::move(work);
  return claims;
}

absl::Status Claims::CheckNewKey(const std::string& key) const {
  GP_RETURN_IF_ERROR(ValidateName(key, "a claim's key"));
  if (claimed_.size() + work_.size() < kMaxClaims) return absl::OkStatus();
  return Failure(absl::StatusCode::kResourceExhausted,
                 "%s cannot be claimed: a model keeps at most %d keys", Quote(key), kMaxClaims);
}

absl::StatusOr<bool> Claims::Claim(const std::string& key) {
  if (claimed_.contains(key)) return false;
  GP_RETURN_IF_ERROR(CheckNewKey(key));
  return claimed_.insert(key).second;
}

absl::StatusOr<PartClaim> Claims::ClaimPart(
    const std::string& worker, const PartRequest& request,
    absl::FunctionRef<bool(const std::string&)> is_present) {
  if (request.parts < 0) return InvalidArgument("parts is %d; it must be 0 or more", request.parts);
  const auto known = work_.find(request.key);
  if (known == work_.end()) {
    GP_RETURN_IF_ERROR(CheckNewKey(request.key));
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

  Work& work = work_[request.key];
  work.parts = request.parts;
  for (const int64_t part : request.finished) work.unfinished.erase(part);
  if (restored_holders_.erase({request.key, worker}) > 0) PutBack(work, worker);
  PartClaim claim;
  if (request.wants_another) {
    const auto abandoned = std::ranges::find_if(
        work.unfinished, [&](const auto& entry) { return !is_present(entry.second); });
    if (abandoned != work.unfinished.end()) {
      claim.part = abandoned->first;
    } else if (work.given_out < work.parts) {
      claim.part = work.given_out++;
    }
    if (claim.part) work.unfinished[*claim.part] = worker;
  }
  claim.unfinished = work.parts - work.given_out + static_cast<int64_t>(work.unfinished.size());
  return claim;
}

void Claims::Release(const std::string& worker) {
  for (auto& [key, work] : work_) PutBack(work, worker);
}

}  // namespace gradpool
