#include "server/failover/standby.h"

#include <utility>

namespace gradpool::failover {

Standby::Standby(const Desk& desk, Journal& journal, Replica& replica, Contact primary,
                 letter::ImageBegins begins)
    : desk_(desk),
      journal_(journal),
      replica_(replica),
      primary_(std::move(primary)),
      lineage_(begins.lineage) {
  journal_.StartAt(begins.confirmed);
  (replica_.answers = std::move(begins.answers)).Inherit(desk_.Now());
}

void Standby::Receive(Letter letter) {
  const auto absorbed = [&courier = desk_.courier, primary = primary_] {
    courier.Send(primary, letter::Absorbed());
  };
  if (auto* entries = std::get_if<letter::Entries>(&letter)) {
    for (Entry& entry : entries->entries)
      journal_.Append(std::make_shared<Pending>(std::move(entry)));
    // First, so that the primary's step goes on while this one's is computed.
    Acknowledge();
    journal_.Confirm(entries->confirmed);
  } else if (auto* object = std::get_if<letter::ImageOfObject>(&letter)) {
    const absl::Status status = replica_.Add(std::move(object->image));
    status.ok() ? absorbed() : desk_.fail(status);
  } else if (auto* rows = std::get_if<letter::ImageOfRows>(&letter)) {
    replica_.AddRows(std::move(*rows), absorbed);
  } else if (std::holds_alternative<letter::ImageEnds>(letter)) {
    replica_.lineage = lineage_;
    journal_.Confirm(0);
  }
}

void Standby::Acknowledge() {
  // One that is catching up holds nobody back, and one that is ready must not fall ever further.
  if (is_whole_ && replica_.is_behind()) return;
  is_whole_ |= replica_.lineage != 0 && !replica_.is_behind();
  if (told_.index == journal_.last() && told_.is_whole == is_whole_) return;
  desk_.courier.Send(primary_, told_ = {journal_.last(), is_whole_});
}

}  // namespace gradpool::failover
