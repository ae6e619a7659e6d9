#include "checkpoint/lock.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <sstream>
#include <utility>

#include "absl/time/clock.h"
#include "base/random.h"
#include "base/status.h"
#include "base/text/text.h"

namespace gradpool::checkpoint {
namespace {

constexpr absl::Duration kBeatEvery = absl::Seconds(1);
constexpr absl::Duration kDeadAfter = absl::Seconds(6);
constexpr absl::Duration kLookEvery = absl::Milliseconds(200);
// For the writes of two that start together to reach the file, of which the later wins.
constexpr absl::Duration kTimeToSettle = absl::Milliseconds(500);
constexpr int64_t kReleased = 0;
// Every write has this size, so that it needs no more of a full disk and never empties the file.
constexpr int kRecordBytes = 256;

struct Holder {
  std::string Describe() const {
    if (process == 0) return "another process";
    return absl::StrFormat("process %d%s", process, host.empty() ? "" : " on " + Quote(host));
  }

  int process = 0;
  uint64_t token = 0;
  int64_t beat = kReleased;
  std::string mount;  // As MountOf gives it.
  std::string host;
};

// The running kernel, and the file as it knows it. Two mounts of one store may each have a flock of
// their own, even on one machine.
std::string MountOf(const std::string& path) {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  struct stat about = {};
  if (boot.empty() || stat(path.c_str(), &about) != 0) return "-";
  return absl::StrFormat("%s:%d:%d", boot, about.st_dev, about.st_ino);
}

bool SharesMount(const Holder& holder, const std::string& path) {
  return holder.mount != "-" && holder.mount == MountOf(path);
}

// As by Ctrl-Z, after which it does not count up and yet will go on.
bool IsStopped(int process) {
  std::string line;
  std::getline(std::ifstream(absl::StrFormat("/proc/%d/stat", process)), line);
  return line.find(") T ") != std::string::npos;
}

// It opens the file anew, since network mounts show others' writes only then.
absl::StatusOr<Holder> ReadHolder(const std::string& path) {
  Holder holder;
  GP_ASSIGN_OR_RETURN(const bool exists, Exists(path));
  if (!exists) return holder;
  GP_ASSIGN_OR_RETURN(const File file, File::Open(path));
  GP_ASSIGN_OR_RETURN(const std::string text,
                      file.ReadText(0, std::min<uint64_t>(file.size(), kRecordBytes)));
  std::istringstream(text) >> holder.process >> holder.token >> holder.beat >> holder.mount >>
      holder.host;
  return holder;
}

absl::Status HeldBy(const Holder& holder, const std::string& path) {
  return Failure(absl::StatusCode::kAlreadyExists, "%s is locked by %s", QuotePath(path),
                 holder.Describe());
}

absl::Status AwaitDeath(const Holder& holder, const std::string& path) {
  if (SharesMount(holder, path) && IsStopped(holder.process)) return HeldBy(holder, path);
  for (absl::Duration waited; waited < kDeadAfter; waited += kLookEvery) {
    absl::SleepFor(kLookEvery);
    GP_ASSIGN_OR_RETURN(const Holder now, ReadHolder(path));
    if (now.beat == kReleased) break;
    if (now.token != holder.token || now.beat != holder.beat) return HeldBy(now, path);
  }
  return absl::OkStatus();
}

}  // namespace

FolderLock::FolderLock(std::string path, std::optional<File> flocked)
    : path_(std::move(path)), flocked_(std::move(flocked)), token_(RandomId()) {}

absl::StatusOr<std::unique_ptr<FolderLock>> FolderLock::Take(const std::string& path) {
  GP_ASSIGN_OR_RETURN(std::optional<File> file, File::OpenToChange(path));
  const File::Locked locked = file->TryLock();
  if (locked != File::Locked::kYes) file.reset();
  GP_ASSIGN_OR_RETURN(const Holder holder, ReadHolder(path));
  if (locked == File::Locked::kByAnother) return HeldBy(holder, path);
  const bool has_flock = file.has_value();
  const bool is_free = holder.beat == kReleased || (has_flock && SharesMount(holder, path));
  if (!is_free) GP_RETURN_IF_ERROR(AwaitDeath(holder, path));
  GP_ASSIGN_OR_RETURN(const Holder after_the_wait, ReadHolder(path));

  std::unique_ptr<FolderLock> lock(new FolderLock(path, std::move(file)));
  lock->follows_a_crash_ = after_the_wait.beat != kReleased;
  if (absl::Status written = lock->Write(1); !written.ok()) {
    if (!has_flock) return written;
    // A full disk must not keep a server from starting.
    MutexLock guard(lock->mu_);
    lock->token_before_ = holder.token;
  }
  if (!has_flock) absl::SleepFor(kTimeToSettle);
  GP_RETURN_IF_ERROR(lock->Check());
  lock->beater_ = std::thread([self = lock.get()] {
    for (int64_t beat = 2; !self->releasing_.WaitFor(kBeatEvery); ++beat)
      self->Beat(beat).IgnoreError();
  });
  return lock;
}

FolderLock::~FolderLock() {
  releasing_.Set();
  if (beater_.joinable()) beater_.join();
  Beat(kReleased).IgnoreError();
}

absl::Status FolderLock::Check() {
  MutexLock lock(mu_);
  return CheckLocked();
}

absl::Status FolderLock::CheckLocked() {
  GP_RETURN_IF_ERROR(lost_);
  GP_ASSIGN_OR_RETURN(const Holder holder, ReadHolder(path_));
  if (holder.token != 0 && holder.token != token_ && holder.token != token_before_)
    lost_ = WithContext(HeldBy(holder, path_), "another server has taken the folder over");
  return lost_;
}

absl::Status FolderLock::Beat(int64_t beat) {
  MutexLock lock(mu_);
  GP_RETURN_IF_ERROR(CheckLocked());
  return Write(beat);
}

absl::Status FolderLock::Write(int64_t beat) const {
  std::array<char, 65> host = {};
  gethostname(host.data(), host.size() - 1);
  const std::string record =
      absl::StrFormat("%-11d\n%d %d %s %s", getpid(), token_, beat, MountOf(path_), host.data());
  GP_ASSIGN_OR_RETURN(const File file, File::OpenToChange(path_));
  return file.Write(0, absl::StrFormat("%-*s\n", kRecordBytes - 1, record));
}

}  // namespace gradpool::checkpoint
