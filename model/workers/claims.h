// How workers divide jobs among themselves with no chief.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "base/members.h"
#include "gradpool/results.h"

namespace gradpool {

// Of one model's keys and unfinished parts. Keys are kept until a rollback undoes them, or a second
// caller could win one.
inline constexpr size_t kMaxClaimBytes = size_t{128} << 20;

struct PartRequest {
  std::string key;
  int64_t parts = 0;
  std::vector<int64_t> finished;
  bool wants_another = true;
};

// Not thread-safe. A call that fails changes nothing.
class Claims {
 public:
  // The step at which each key was claimed, or its task was finished.
  using Claimed = std::map<std::string, int64_t>;

  struct Work {
    int64_t parts = 0;
    int64_t given_out = 0;
    std::map<int64_t, std::string> unfinished;  // Whose each is, or "" for nobody's.

    bool operator==(const Work&) const = default;
  };

  // The inverse of claimed() and work(). InvalidArgument for what no calls could have led to.
  //
  // A part keeps its holder until that worker's next ClaimPart for the key, which puts it back
  // unless it reports it. The worker may have reported it since the save, and would never again.
  static absl::StatusOr<Claims> From(Claimed claimed, std::map<std::string, Work> work);
  const Claimed& claimed() const { return claimed_; }
  const std::map<std::string, Work>& work() const { return work_; }

  // Whether this is the first claim of `key`.
  absl::StatusOr<bool> Claim(const std::string& key, int64_t step);

  // Returns who has the task, which is `worker` unless another that is present has, or "" if the
  // key has been claimed.
  absl::StatusOr<std::string> BeginTask(const std::string& key, const std::string& worker,
                                        absl::FunctionRef<bool(const std::string&)> is_present);
  absl::Status FinishTask(const std::string& key, int64_t step);
  // Does nothing unless `worker` has it.
  void AbandonTask(const std::string& key, const std::string& worker);
  // claimed(), as it would be if `worker` finished its tasks at `step`.
  Claimed ClaimedAfter(const std::string& worker, int64_t step) const;

  // Gives out the parts of absent workers first, and then new ones in order.
  absl::StatusOr<PartClaim> ClaimPart(const std::string& worker, const PartRequest& request,
                                      absl::FunctionRef<bool(const std::string&)> is_present);

  // Puts a worker's parts and tasks back, for it may return under the same name without them.
  void Release(const std::string& worker);

  // For a model that goes back to `step`: forgets the work, and the claims from that step on.
  void RollBack(int64_t step);
  // Whether Add would take these.
  absl::Status CheckAdd(const Claimed& claimed) const;
  void Add(const Claimed& claimed);

  GP_MEMBERS(bytes, claimed, tasks, work, restored_holders)

 private:
  absl::Status CheckRoom(const std::string& key, size_t bytes) const;

  size_t bytes_ = 0;
  Claimed claimed_;
  std::map<std::string, std::string> tasks_;  // Who has each. They are not saved.
  std::map<std::string, Work> work_;
  std::set<std::pair<std::string, std::string>> restored_holders_;  // A key and a worker.
};

}  // namespace gradpool
