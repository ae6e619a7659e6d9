// A primary's end of the link to its standby.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <set>
#include <utility>

#include "server/failover/journal.h"

namespace gradpool::failover {

using OnFiled = std::function<void(const letter::Filed&)>;

// Sends an image of the replica, and between its letters every entry that the image lacks. The
// standby acknowledges those from the start, so it has nothing left to ask for when the image ends.
// Create it with std::make_shared.
class Partner : public std::enable_shared_from_this<Partner> {
 public:
  Partner(const Desk& desk, const Journal& journal, Contact contact);
  ~Partner();
  void Start(Replica& replica);

  // Whether no entry is pending that a standby could not follow.
  static bool CanStart(const Journal& journal);

  const Contact& contact() const { return contact_; }
  uint64_t acknowledged() const { return acknowledged_; }
  // Whether it has the whole state.
  bool is_whole() const { return is_whole_; }
  // True once, when it has become whole. NoteHasCheckpoints is to follow.
  bool WantsCheckpoints() { return is_whole_ && !std::exchange(has_wanted_checkpoints_, true); }
  void NoteHasCheckpoints() { has_checkpoints_ = true; }
  // Whether etcd may list it.
  bool is_ready() const;
  // The replica has changed in a way that entries cannot tell. The standby must start again.
  bool is_outdated() const { return is_outdated_; }
  void Outdate() { is_outdated_ = true; }

  // Sends the prepared entries if one of them is waited for, or if `even_so`.
  void Ship(bool even_so = false);
  void Receive(const Letter& letter);
  // One at a time.
  void File(const letter::Filing& filing, OnFiled done);

 private:
  void SendImage();
  void SendOfImage(const Letter& letter);
  void OnRows(absl::StatusOr<std::optional<TableRows>> rows);

  const Desk& desk_;
  const Journal& journal_;
  const Contact contact_;
  const absl::Time began_;
  uint64_t shipped_;
  uint64_t told_confirmed_;
  uint64_t acknowledged_ = 0;
  bool is_whole_ = false;
  bool has_wanted_checkpoints_ = false;
  bool has_checkpoints_ = false;
  bool is_outdated_ = false;
  OnFiled on_filed_;
  std::set<uint64_t> set_aside_;  // For warm starts, by the entries that were shipped.

  std::deque<FrozenImage> images_;  // Taken, and not yet wholly sent.
  size_t images_left_ = 0;          // With those that are still being taken.
  bool is_first_sent_ = false;      // But for its rows.
  bool is_reading_rows_ = false;
  bool has_ended_ = false;
  int unabsorbed_ = 0;
  // The standby keeps the entries until the image ends. So that they take no more memory than it
  // does, the image gets as much of the link as they have had.
  uint64_t bytes_owed_ = 0;
};

}  // namespace gradpool::failover
