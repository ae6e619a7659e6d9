// The accumulators and models that a server holds, by name.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <variant>

#include "absl/functional/function_ref.h"
#include "accumulator/hosted_accumulator.h"
#include "model/hosted_model.h"

namespace gradpool::server {

using Hosted = std::variant<std::shared_ptr<HostedDense>, std::shared_ptr<HostedSparse>,
                            std::shared_ptr<HostedModel>>;
using Objects = std::map<std::string, Hosted>;  // By name.

// "a sparse accumulator".
const char* KindOf(const Hosted& hosted);
// What the other daemons know it by: its first incarnation.
uint64_t IdentityOf(const Hosted& hosted);
// InvalidArgument if it is an accumulator.
absl::StatusOr<std::shared_ptr<HostedModel>> AsModel(const Hosted& hosted);

// Thread-safe.
class Registry {
 public:
  struct Opened {
    Hosted hosted;
    bool created;  // By this call, or by an earlier attempt of it.
  };

  struct Entry {
    Hosted hosted;
    CallId creator;
  };
  using Entries = std::map<std::string, Entry>;  // By name.

  // What it remembers for retries.
  struct Answers {
    void Inherit(absl::Time now) {
      deletions.Inherit(now);
      sources.Inherit(now);
    }

    ReplyCache<absl::Status> deletions;
    ReplyCache<int64_t> sources;  // The checkpoint that each call takes something back from.
  };

  Registry(Clock& clock, int64_t max_objects)
      : clock_(clock),
        max_objects_(max_objects),
        answers_{ReplyCache<absl::Status>(clock.Now()), ReplyCache<int64_t>(clock.Now())} {}

  // Why it is closed, or OK.
  absl::Status status() const;

  // NotFound lists the names that there are.
  absl::StatusOr<Hosted> Find(const std::string& name) const;
  absl::StatusOr<std::shared_ptr<HostedModel>> FindModel(const std::string& name) const;
  Objects All() const;

  // Returns what has this name, or else what `create` makes, which may be nothing. Creations run
  // one at a time, so that workers who start together need memory for only one model. This may
  // therefore block, while Find does not.
  absl::StatusOr<std::optional<Opened>> Open(
      const std::string& name, const CallId& call,
      absl::FunctionRef<absl::StatusOr<std::optional<Hosted>>()> create);

  // `announce` runs under the lock, if this call is what deletes it.
  absl::Status Delete(
      const std::string& name, const CallId& call,
      absl::FunctionRef<void(const Hosted&)> announce = [](const Hosted&) {});
  // Does nothing if the name is not, or no longer, that of the model with this identity.
  void DeleteModel(const std::string& name, uint64_t identity);

  // For a call that takes something back, and may be retried after a failover: the checkpoint that
  // an earlier attempt chose, and whether that attempt has put it in place.
  std::optional<int64_t> SourceOf(const CallId& call);
  bool WasPutBy(const std::string& name, const CallId& call) const;

  // Puts what has been restored in the place of whatever has the name, whose waiting calls then try
  // again. `announce` runs first, with no creation or pause between the two, and may fail it.
  absl::Status Replace(const std::string& name, const Entry& entry,
                       absl::FunctionRef<absl::Status()> announce);

  // Fails later calls with `reason`, unless it is closed already. A strand's task may call this.
  void Refuse(const absl::Status& reason);
  // Fails the waiting calls, and all later ones, with `reason`. What it holds can still be saved.
  void Close(const absl::Status& reason);
  // As Close, and drops what it holds.
  void Clear(const absl::Status& reason);
  // Takes calls again, for these: after Clear any, and after Close those that it holds.
  void Reopen(const Objects& objects);

  // For a failover, and apart from Close and Reopen. Pause is as Clear, and only Resume undoes it.
  void Pause(const absl::Status& reason);
  bool is_paused() const;
  void Resume(Entries entries, Answers answers);

 private:
  absl::Status StatusLocked() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) {
    return closed_.ok() ? paused_ : closed_;
  }
  void Drop(absl::Status Registry::* why, const absl::Status& reason);
  absl::Status NotFound() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  Clock& clock_;
  const int64_t max_objects_;
  Mutex creating_;  // Before mu_.
  mutable Mutex mu_;
  Entries entries_ ABSL_GUARDED_BY(mu_);
  Answers answers_ ABSL_GUARDED_BY(mu_);
  absl::Status closed_ ABSL_GUARDED_BY(mu_);
  absl::Status paused_ ABSL_GUARDED_BY(mu_);
};

}  // namespace gradpool::server
