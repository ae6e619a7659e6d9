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
#include "gradpool/results.h"

namespace gradpool {

// Of one model's keys and unfinished parts. Keys are kept for the life of the model, or a second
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
  static absl::StatusOr<Claims> From(std::set<std::string> claimed,
                                     std::map<std::string, Work> work);
  const std::set<std::string>& claimed() const { return claimed_; }
  const std::map<std::string, Work>& work() const { return work_; }

  // Whether this is the first claim of `key`.
  absl::StatusOr<bool> Claim(const std::string& key);

  // Gives out the parts of absent workers first, and then new ones in order.
  absl::StatusOr<PartClaim> ClaimPart(const std::string& worker, const PartRequest& request,
                                      absl::FunctionRef<bool(const std::string&)> is_present);

  // Puts a worker's parts back, for it may return under the same name without them.
  void Release(const std::string& worker);

  // For a model that goes back in time: what was done since has been undone.
  void ForgetWork();

 private:
  absl::Status CheckRoom(const std::string& key, size_t bytes) const;

  size_t bytes_ = 0;
  std::set<std::string> claimed_;
  std::map<std::string, Work> work_;
  std::set<std::pair<std::string, std::string>> restored_holders_;  // A key and a worker.
};

}  // namespace gradpool
