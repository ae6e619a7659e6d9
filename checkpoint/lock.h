// Keeps a second server out of a data folder.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <thread>

#include "absl/status/statusor.h"
#include "base/threads/event.h"
#include "base/threads/mutex.h"
#include "checkpoint/file.h"

namespace gradpool::checkpoint {

// Some mounts have no flock, and others have one that no other machine sees. So the holder also
// counts up in the file, and a newcomer that cannot tell otherwise watches whether the count moves.
// A holder that was frozen meanwhile finds another's name there, and writes nothing more.
//
// Thread-safe.
class FolderLock {
 public:
  // AlreadyExists, naming the holder, if there is one. After a holder's crash this takes a few
  // seconds, unless that used the same mount and flock works.
  static absl::StatusOr<std::unique_ptr<FolderLock>> Take(const std::string& path);
  ~FolderLock();

  // Call it before each change to the folder. Once another has taken the lock, it always fails.
  absl::Status Check();

  // Whether the holder before never let go.
  bool follows_a_crash() const { return follows_a_crash_; }

 private:
  FolderLock(std::string path, std::optional<File> flocked);

  // Writes `beat` to the file, unless that has another's name.
  absl::Status Beat(int64_t beat);
  absl::Status CheckLocked() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  absl::Status Write(int64_t beat) const;

  const std::string path_;
  const std::optional<File> flocked_;
  const uint64_t token_;
  bool follows_a_crash_ = false;
  Event releasing_;
  std::thread beater_;

  Mutex mu_;
  uint64_t token_before_ ABSL_GUARDED_BY(mu_) = 0;  // What the file has if the disk was full.
  absl::Status lost_ ABSL_GUARDED_BY(mu_);
};

}  // namespace gradpool::checkpoint
