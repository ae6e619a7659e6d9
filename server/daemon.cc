#include "server/daemon.h"

#include "base/text/log.h"
#include "base/text/text.h"
#include "server/cluster/follower.h"
#include "server/cluster/leader.h"
#include "server/failover/member.h"
#include "server/monitoring/timeline.h"

namespace gradpool::server {

HostedModel::Ties Daemon::TiesOf(const std::string& name, uint64_t identity) const {
  HostedModel::Ties ties = member != nullptr ? member->TiesOf(identity)
                           : leader          ? leader->TiesOf(identity)
                                             : follower->TiesOf(identity);
  ties.on_warning = [name](const std::string& text) {
    Log(LogLevel::kWarning, absl::StrFormat("model %s: %s", Quote(name), text));
  };
  if (timeline != nullptr) ties.observer = timeline->Observe(name);
  ties.max_workers = options.max_workers;
  return ties;
}

Hosted Daemon::Created(const std::string& name, const CallId& call, Hosted created) const {
  if (member != nullptr) member->NoteCreated(name, call, created);
  return created;
}

}  // namespace gradpool::server
