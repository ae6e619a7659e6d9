#include "wire/shared_memory/segment.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include <cerrno>
#include <cstring>
#include <utility>

#include "base/random.h"
#include "base/status.h"
#include "base/text/text.h"

namespace gradpool::wire {
namespace {

constexpr int kReadWrite = PROT_READ | PROT_WRITE;
constexpr int kSealFutureWrite = 0x10;  // Older C libraries lack its name.

absl::Status Allocate(const Descriptor& file, uint64_t size) {
  // Past this limit the kernel would not just fail, but end the process with SIGXFSZ.
  rlimit largest = {};
  if (getrlimit(RLIMIT_FSIZE, &largest) == 0 && size > largest.rlim_cur)
    return absl::ResourceExhaustedError(std::strerror(EFBIG));
  // In pieces, since a signal undoes the whole of one.
  constexpr uint64_t kPiece = uint64_t{2} << 20;
  for (uint64_t done = 0; done < size;) {
    const uint64_t piece = std::min(kPiece, size - done);
    if (fallocate(file.number(), 0, static_cast<off_t>(done), static_cast<off_t>(piece)) == 0) {
      done += piece;
    } else if (errno != EINTR) {
      return absl::ResourceExhaustedError(std::strerror(errno));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::unique_ptr<Segment>> Segment::Create(uint64_t size) {
  const auto failure = [size](absl::string_view why) {
    return Failure(absl::StatusCode::kResourceExhausted, "cannot make %s of shared memory: %s",
                   FormatBytes(size), why);
  };
  Descriptor file(memfd_create("gradpool", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!file.is_open()) return failure(std::strerror(errno));
  if (const absl::Status status = Allocate(file, size); !status.ok())
    return failure(status.message());
  // A page that was never touched looks like a hole to Accept. But one that only the server or an
  // overlay uses need not stay in this mapping, where it would count in the resident size.
  void* data = mmap(nullptr, size, kReadWrite, MAP_SHARED | MAP_POPULATE, file.number(), 0);
  if (data == MAP_FAILED) return failure(std::strerror(errno));
  madvise(data, size, MADV_DONTNEED);
  std::unique_ptr<Segment> segment(new Segment(data, size));
  segment->id_ = RandomId();
  segment->file_ = std::move(file);
  return segment;
}

std::unique_ptr<Segment> Segment::Accept(const Descriptor& file) {
  // The server sets the seals itself, and only a memfd takes them. Huge pages can run out.
  struct statfs system = {};
  struct stat facts = {};
  if (fcntl(file.number(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW) != 0 ||
      fstatfs(file.number(), &system) != 0 || system.f_type != TMPFS_MAGIC ||
      fstat(file.number(), &facts) != 0) {
    return nullptr;
  }
  void* data = mmap(nullptr, facts.st_size, kReadWrite, MAP_SHARED, file.number(), 0);
  const bool is_writable = data != MAP_FAILED;
  if (!is_writable) data = mmap(nullptr, facts.st_size, PROT_READ, MAP_SHARED, file.number(), 0);
  if (data == MAP_FAILED) return nullptr;
  std::unique_ptr<Segment> segment(new Segment(data, facts.st_size));
  segment->is_writable_ = is_writable;
  madvise(data, segment->size(), MADV_DONTFORK);

  // Mappings that exist can still be written to, but no hole can be punched. Before Linux 5.1 the
  // seal is unknown.
  if (fcntl(file.number(), F_ADD_SEALS, kSealFutureWrite) != 0 && errno != EINVAL) return nullptr;
  if (lseek(file.number(), 0, SEEK_HOLE) < facts.st_size) return nullptr;
  return segment;
}

Segment::~Segment() { munmap(data_, size_); }

void Segment::MakePrivate() {
  if (std::exchange(id_, 0) == 0) return;
  // It fails only if the process is out of memory, and the caller's tensors would then be gone.
  GP_CHECK(mmap(data_, size_, kReadWrite, MAP_PRIVATE | MAP_FIXED, file_.number(), 0) == data_);
  file_ = Descriptor();
}

}  // namespace gradpool::wire
