// A standby's end of the link to its primary.
#pragma once

#include <cstdint>

#include "server/failover/journal.h"

namespace gradpool::failover {

// Builds the replica from the primary's image, and keeps its entries. Its acknowledgements are the
// fence: once it is destroyed, that primary can confirm nothing until etcd lets it go on alone.
class Standby {
 public:
  Standby(const Desk& desk, Journal& journal, Replica& replica, Contact primary,
          letter::ImageBegins begins);

  const Contact& primary() const { return primary_; }
  bool is_whole() const { return is_whole_; }

  // Takes the image's letters and the entries.
  void Receive(Letter letter);
  // Tells the primary what it has, if that is news.
  void Acknowledge();

 private:
  const Desk& desk_;
  Journal& journal_;
  Replica& replica_;
  const Contact primary_;
  const uint64_t lineage_;
  bool is_whole_ = false;
  letter::Have told_;
};

}  // namespace gradpool::failover
