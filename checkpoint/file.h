// Files and folders that must survive a loss of power.
//
// A failure names the path and the cause. It is DataLoss only if a file that is read is missing,
// short or unreadable on its medium, and never NotFound, FailedPrecondition or Unavailable.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "base/system/descriptor.h"

namespace gradpool::checkpoint {

class File {
 public:
  // Empties one that exists.
  static absl::StatusOr<File> Create(const std::string& path);
  static absl::StatusOr<File> Open(const std::string& path);
  // For reading and writing. Creates it if need be, and keeps what it has.
  static absl::StatusOr<File> OpenToChange(const std::string& path);

  File(File&&) = default;
  ~File();

  // When it was opened.
  uint64_t size() const { return size_; }

  absl::Status Read(uint64_t offset, std::span<std::byte> out) const;
  absl::StatusOr<std::string> ReadText(uint64_t offset, uint64_t bytes) const;
  absl::Status Write(uint64_t offset, std::span<const std::byte> bytes) const;
  absl::Status Write(uint64_t offset, std::string_view text) const;
  absl::Status Sync() const;

  // With flock, until this is destroyed.
  enum class Locked { kYes, kByAnother, kNotOnThisFileSystem };
  Locked TryLock();

 private:
  File(int descriptor, std::string path) : descriptor_(descriptor), path_(std::move(path)) {}

  Descriptor descriptor_;
  std::string path_;
  uint64_t size_ = 0;
  int locked_by_ = 0;  // A process id.
};

// A path in full, fit for a message.
std::string QuotePath(std::string_view path);
// DataLoss: "`path` is damaged: `how`".
absl::Status Damaged(const std::string& path, std::string_view how);

// `path` as it is if the working directory cannot be told.
std::string Absolute(const std::string& path);
// False only if it is known not to.
absl::StatusOr<bool> Exists(const std::string& path);
// InvalidArgument unless `path` is a plain file, or free. A rename would replace even a device.
absl::Status CheckReplaceable(const std::string& path);
absl::Status CheckWritable(const std::string& folder);
// The names in a folder, sorted.
absl::StatusOr<std::vector<std::string>> ListFolder(const std::string& path);

// Sizes by inode, so that a file with several names counts once.
using FileSizes = std::map<uint64_t, uint64_t>;
// Of the files in a folder and below, leaving out what cannot be seen.
FileSizes FilesUnder(const std::string& path);
uint64_t TotalOf(const FileSizes& files);
// No value if it cannot be seen.
std::optional<uint64_t> InodeOf(const std::string& path);
// What may still be written to the disk that has `path`. No value if that is not known.
std::optional<uint64_t> FreeBytesAt(const std::string& path);

// These sync what they change, and the folder that holds it.
absl::Status MakeFolders(const std::string& path);
absl::Status Rename(const std::string& from, const std::string& to);
// A file, or a folder with all that it holds. Others may be removing it too, or have done so.
absl::Status Remove(const std::string& path);

// Gives a file a second name, and leaves the folder of that to the caller to sync.
absl::Status Link(const std::string& existing, const std::string& path);
// Syncs the file, and leaves its folder to the caller.
absl::Status WriteText(const std::string& path, std::string_view text);
absl::Status SyncFolder(const std::string& path);

// Has a write beyond `ulimit -f` fail as on a full disk, where it would end the process.
void SurviveFileSizeLimit();

}  // namespace gradpool::checkpoint
