#include "server/monitoring/timeline_file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <string_view>
#include <tuple>
#include <utility>

#include "base/status.h"
#include "base/text/characters.h"

namespace gradpool::server {
namespace {

// With a first event in place, every other can begin with a comma.
constexpr std::string_view kOpening =
    R"([{"ph":"M","pid":0,"tid":0,"name":"process_name","args":{"name":"gradpool"}})";
constexpr std::string_view kClosing = "\n]\n";

bool WriteAt(int file, std::string_view text, uint64_t offset) {
  while (!text.empty()) {
    const ssize_t count = pwrite(file, text.data(), text.size(), static_cast<off_t>(offset));
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) return false;
    text.remove_prefix(count);
    offset += count;
  }
  return true;
}

}  // namespace

TimelineFile::TimelineFile(std::string path) : path_(std::move(path)) {}

TimelineFile::TimelineFile(TimelineFile&& other) noexcept
    : path_(other.path_), file_(std::exchange(other.file_, -1)), size_(other.size_) {}

TimelineFile::~TimelineFile() {
  if (file_ >= 0) close(file_);
}

absl::StatusOr<TimelineFile> TimelineFile::Open(const std::string& path) {
  std::error_code ignored;  // The path may be opened again after a change of directory.
  TimelineFile file(std::filesystem::absolute(path, ignored));
  GP_RETURN_IF_ERROR(file.Take());
  std::string start(kOpening.size() + kClosing.size() + 1, '\0');
  const ssize_t count = pread(file.file_, start.data(), start.size(), 0);
  if (count != 0 && !start.starts_with(kOpening)) return file.Fault("it holds something else");
  // One with no events is not worth the place of the one before it.
  const bool has_events = std::cmp_equal(count, start.size());
  GP_RETURN_IF_ERROR(has_events ? file.StartAfresh() : file.Append(""));
  return file;
}

absl::Status TimelineFile::Take() {
  if (struct stat there; stat(path_.c_str(), &there) == 0 && !S_ISREG(there.st_mode)) {
    return Fault("it is not a regular file");
  }
  file_ = open(path_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
  if (file_ < 0) return Fault(std::strerror(errno));
  if (flock(file_, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK) return absl::OkStatus();
  close(std::exchange(file_, -1));
  return Fault("another server is writing it");
}

absl::Status TimelineFile::StartAfresh() {
  size_ = 0;
  if (std::rename(path_.c_str(), (path_ + ".1").c_str()) == 0 || errno == ENOENT) {
    close(std::exchange(file_, -1));
  } else if (ftruncate(file_, 0) != 0) {  // A file that is mounted by itself cannot be renamed.
    return Fault(std::strerror(errno));
  }
  return Append("");
}

absl::Status TimelineFile::Append(const std::string& events) {
  if (file_ < 0) GP_RETURN_IF_ERROR(Take());
  const std::string text = size_ == 0 ? std::string(kOpening) + events : events;
  if (WriteAt(file_, text + std::string(kClosing), size_)) {
    size_ += text.size();
    return absl::OkStatus();
  }
  absl::Status fault = Fault(std::strerror(errno));
  // These bytes were there before, so even a full disk has room for them.
  WriteAt(file_, kClosing, size_);
  std::ignore = ftruncate(file_, static_cast<off_t>(size_ == 0 ? 0 : size_ + kClosing.size()));
  return fault;
}

absl::Status TimelineFile::Fault(const char* cause) const {
  return FailedPrecondition("cannot write the timeline %s: %s", Printable(path_), cause);
}

}  // namespace gradpool::server
