// The accumulators and models that a server holds, by name.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <variant>

#include "absl/functional/function_ref.h"
#include "accumulator/hosted_accumulator.h"
#include "model/hosted_model.h"

namespace gradpool::server {

class Timeline;

using Hosted = std::variant<std::shared_ptr<HostedDense>, std::shared_ptr<HostedSparse>,
                            std::shared_ptr<HostedModel>>;

// "a sparse accumulator".
const char* KindOf(const Hosted& hosted);
// InvalidArgument if it is an accumulator.
absl::StatusOr<std::shared_ptr<HostedModel>> AsModel(const Hosted& hosted);

// Thread-safe.
class Registry {
 public:
  struct Opened {
    Hosted hosted;
    bool created;  // By this call, or by an earlier attempt of it.
  };

  Registry(Clock& clock, int64_t max_objects, int64_t max_workers)
      : clock_(clock),
        max_objects_(max_objects),
        max_workers_(max_workers),
        deletions_(clock.Now()) {}

  // Before the first model: each that is created or restored then has its events written there.
  void SetTimeline(const Timeline* timeline) { timeline_ = timeline; }

  // Why it is closed, or OK.
  absl::Status status() const;

  // NotFound lists the names that there are.
  absl::StatusOr<Hosted> Find(const std::string& name) const;
  absl::StatusOr<std::shared_ptr<HostedModel>> FindModel(const std::string& name) const;
  std::map<std::string, Hosted> All() const;

  // Returns what has this name, or else what `create` makes, which may be nothing. Creations run
  // one at a time, so that workers who start together need memory for only one model. This may
  // therefore block, while Find does not.
  absl::StatusOr<std::optional<Opened>> Open(
      const std::string& name, const CallId& call,
      absl::FunctionRef<absl::StatusOr<std::optional<Hosted>>()> create);

  absl::Status Delete(const std::string& name, const CallId& call);
  void DeleteModels(const std::set<uint64_t>& identities);

  // Puts what has been restored in the place of whatever has the name, whose waiting calls then try
  // again. `announce` runs first, with no creation between the two. Requires that it is not closed.
  void Replace(const std::string& name, const Hosted& hosted, absl::FunctionRef<void()> announce);

  // Fails the waiting calls, and all later ones, with `reason`. What it holds can still be saved.
  void Close(const absl::Status& reason);
  // As Close, and drops what it holds.
  void Clear(const absl::Status& reason);
  // Takes calls again, for these: after Clear any, and after Close those that it holds.
  void Reopen(const std::map<std::string, Hosted>& objects);

 private:
  struct Entry {
    Hosted hosted;
    CallId creator;
  };

  absl::Status NotFound() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void Equip(const std::string& name, const Hosted& hosted) const;

  Clock& clock_;
  const int64_t max_objects_;
  const int64_t max_workers_;
  const Timeline* timeline_ = nullptr;
  Mutex creating_;  // Before mu_.
  mutable Mutex mu_;
  std::map<std::string, Entry> entries_ ABSL_GUARDED_BY(mu_);
  ReplyCache<absl::Status> deletions_ ABSL_GUARDED_BY(mu_);
  absl::Status closed_ ABSL_GUARDED_BY(mu_);
};

}  // namespace gradpool::server
