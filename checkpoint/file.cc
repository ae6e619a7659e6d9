#include "checkpoint/file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <filesystem>
#include <system_error>
#include <utility>

#include "absl/strings/escaping.h"
#include "base/status.h"

namespace gradpool::checkpoint {
namespace {

namespace fs = std::filesystem;

absl::StatusCode CodeOf(int error) {
  if (error == EACCES || error == EPERM || error == EROFS) {
    return absl::StatusCode::kPermissionDenied;
  }
  for (const int shortage : {ENOSPC, EDQUOT, EFBIG, ENOMEM, EMFILE, ENFILE}) {
    if (error == shortage) return absl::StatusCode::kResourceExhausted;
  }
  return absl::StatusCode::kInternal;
}

absl::Status Cannot(const char* verb, const std::string& path, int error) {
  return Failure(CodeOf(error), "cannot %s %s: %s", verb, QuotePath(path),
                 std::generic_category().message(error));
}

absl::Status CannotRead(const std::string& path, int error) {
  if (error == ENOENT || error == ENOTDIR) {
    return Failure(absl::StatusCode::kDataLoss, "%s is missing", QuotePath(path));
  }
  if (error == EIO || error == EBADMSG || error == ELOOP) {
    return Damaged(path, std::generic_category().message(error));
  }
  return Cannot("read", path, error);
}

std::string ParentOf(const std::string& path) {
  const fs::path whole(path);
  const fs::path parent = (whole.has_filename() ? whole : whole.parent_path()).parent_path();
  return parent.empty() ? "." : parent.string();
}

// Returns 0 or errno.
int TrySyncFolder(const std::string& path) {
  const Descriptor folder(open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (!folder.is_open()) return errno;
  // Some network file systems have nothing to do for a folder, and say EINVAL.
  return fsync(folder.number()) == 0 || errno == EINVAL ? 0 : errno;
}

}  // namespace

std::string QuotePath(std::string_view path) {
  return '"' + absl::Utf8SafeCHexEscape(std::string(path)) + '"';
}

absl::Status Damaged(const std::string& path, std::string_view how) {
  return Failure(absl::StatusCode::kDataLoss, "%s is damaged: %s", QuotePath(path), how);
}

absl::StatusOr<File> File::Create(const std::string& path) {
  const int descriptor = open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
  if (descriptor < 0) return Cannot("create", path, errno);
  return File(descriptor, path);
}

absl::StatusOr<File> File::Open(const std::string& path) {
  // Opening a pipe would wait for its writer.
  const int descriptor = open(path.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC);
  if (descriptor < 0) return CannotRead(path, errno);
  File file(descriptor, path);
  struct stat about = {};
  if (fstat(descriptor, &about) != 0) return CannotRead(path, errno);
  if (!S_ISREG(about.st_mode)) return Damaged(path, "it is not a file");
  file.size_ = about.st_size;
  return file;
}

absl::StatusOr<File> File::OpenToChange(const std::string& path) {
  const int descriptor = open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
  if (descriptor < 0) return Cannot("create", path, errno);
  return File(descriptor, path);
}

File::Locked File::TryLock() {
  if (flock(descriptor_.number(), LOCK_EX | LOCK_NB) != 0)
    return errno == EWOULDBLOCK ? Locked::kByAnother : Locked::kNotOnThisFileSystem;
  locked_by_ = getpid();
  return Locked::kYes;
}

File::~File() {
  // Closing is not enough while a forked child has the descriptor.
  if (descriptor_.is_open() && locked_by_ == getpid()) flock(descriptor_.number(), LOCK_UN);
}

absl::Status File::Read(uint64_t offset, std::span<std::byte> out) const {
  while (!out.empty()) {
    const ssize_t done =
        pread(descriptor_.number(), out.data(), out.size(), static_cast<off_t>(offset));
    if (done < 0 && errno == EINTR) continue;
    if (done < 0) return CannotRead(path_, errno);
    if (done == 0) return Damaged(path_, "it ends too soon");
    offset += done;
    out = out.subspan(done);
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> File::ReadText(uint64_t offset, uint64_t bytes) const {
  // A million claims of the longest names would be less.
  constexpr uint64_t kMostBytes = uint64_t{4} << 30;
  if (bytes > kMostBytes) return Damaged(path_, "it is far too long");
  std::string text(bytes, '\0');
  GP_RETURN_IF_ERROR(Read(offset, std::as_writable_bytes(std::span(text))));
  return text;
}

absl::Status File::Write(uint64_t offset, std::span<const std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t done =
        pwrite(descriptor_.number(), bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (done < 0 && errno == EINTR) continue;
    if (done <= 0) return Cannot("write", path_, done < 0 ? errno : ENOSPC);
    offset += done;
    bytes = bytes.subspan(done);
  }
  return absl::OkStatus();
}

absl::Status File::Write(uint64_t offset, std::string_view text) const {
  return Write(offset, std::as_bytes(std::span(text)));
}

absl::Status File::Sync() const {
  return fsync(descriptor_.number()) == 0 ? absl::OkStatus() : Cannot("write", path_, errno);
}

std::string Absolute(const std::string& path) {
  std::error_code error;
  const fs::path absolute = fs::absolute(path, error);
  return error ? path : absolute.string();
}

absl::StatusOr<bool> Exists(const std::string& path) {
  struct stat about = {};
  if (lstat(path.c_str(), &about) == 0) return true;
  if (errno == ENOENT || errno == ENOTDIR) return false;
  return Cannot("look for", path, errno);
}

absl::Status CheckReplaceable(const std::string& path) {
  struct stat about = {};
  if (!path.empty() && (lstat(path.c_str(), &about) != 0 || S_ISREG(about.st_mode))) {
    return absl::OkStatus();
  }
  return InvalidArgument("%s must be a new file or a plain one, and not a folder, link or device",
                         QuotePath(path));
}

absl::StatusOr<std::vector<std::string>> ListFolder(const std::string& path) {
  std::vector<std::string> names;
  std::error_code error;
  for (fs::directory_iterator entry(path, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    names.push_back(entry->path().filename());
  }
  if (error) return Cannot("list", path, error.value());
  std::ranges::sort(names);
  return names;
}

FileSizes FilesUnder(const std::string& path) {
  FileSizes files;
  std::error_code error;
  for (fs::recursive_directory_iterator entry(path, error);
       !error && entry != fs::recursive_directory_iterator(); entry.increment(error)) {
    struct stat facts = {};
    if (stat(entry->path().c_str(), &facts) == 0 && S_ISREG(facts.st_mode))
      files[facts.st_ino] = facts.st_size;
  }
  return files;
}

uint64_t TotalOf(const FileSizes& files) {
  uint64_t total = 0;
  for (const auto& [inode, bytes] : files) total += bytes;
  return total;
}

std::optional<uint64_t> InodeOf(const std::string& path) {
  struct stat facts = {};
  return stat(path.c_str(), &facts) == 0 ? std::optional<uint64_t>(facts.st_ino) : std::nullopt;
}

std::optional<uint64_t> FreeBytesAt(const std::string& path) {
  std::error_code error;
  const fs::space_info space = fs::space(path, error);
  // Some mounts of object stores say that they have no size at all.
  if (error || space.capacity == 0) return std::nullopt;
  return space.available;
}

absl::Status CheckWritable(const std::string& folder) {
  if (faccessat(AT_FDCWD, folder.c_str(), W_OK | X_OK, AT_EACCESS) == 0) return absl::OkStatus();
  return Cannot("write to the folder", folder, errno);
}

absl::Status MakeFolders(const std::string& path) {
  const std::string parent = ParentOf(path);
  GP_ASSIGN_OR_RETURN(const bool has_parent, Exists(parent));
  if (!has_parent && parent != path) GP_RETURN_IF_ERROR(MakeFolders(parent));
  if (mkdir(path.c_str(), 0777) == 0) return SyncFolder(parent);
  const int error = errno;
  std::error_code ignored;
  if (fs::is_directory(path, ignored)) return absl::OkStatus();
  return Cannot("create the folder", path, error == EEXIST ? ENOTDIR : error);
}

absl::Status Rename(const std::string& from, const std::string& to) {
  if (rename(from.c_str(), to.c_str()) != 0) return Cannot("rename a file to", to, errno);
  return SyncFolder(ParentOf(to));
}

absl::Status Link(const std::string& existing, const std::string& path) {
  if (link(existing.c_str(), path.c_str()) != 0) return Cannot("make the link", path, errno);
  return absl::OkStatus();
}

absl::Status Remove(const std::string& path) {
  std::error_code error;
  // Something that vanishes under it stops remove_all short.
  do {
    fs::remove_all(path, error);
  } while (error.value() == ENOENT && Exists(path).value_or(false));
  if (error && Exists(path).value_or(true)) return Cannot("remove", path, error.value());
  const int failure = TrySyncFolder(ParentOf(path));
  if (failure == 0 || failure == ENOENT || failure == ENOTDIR) return absl::OkStatus();
  return Cannot("sync", ParentOf(path), failure);
}

absl::Status WriteText(const std::string& path, std::string_view text) {
  GP_ASSIGN_OR_RETURN(const File file, File::Create(path));
  GP_RETURN_IF_ERROR(file.Write(0, text));
  return file.Sync();
}

absl::Status SyncFolder(const std::string& path) {
  const int error = TrySyncFolder(path);
  return error == 0 ? absl::OkStatus() : Cannot("sync", path, error);
}

void SurviveFileSizeLimit() {
  struct sigaction now = {};
  if (sigaction(SIGXFSZ, nullptr, &now) == 0 && now.sa_handler == SIG_DFL) {
    std::signal(SIGXFSZ, SIG_IGN);
  }
}

}  // namespace gradpool::checkpoint
