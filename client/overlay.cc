#include "client/overlay.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/memory/buffer.h"
#include "base/status.h"
#include "client/connection.h"
#include "client/shared_tensors.h"

namespace gradpool::client {
namespace {

// Older C libraries lack their names, and older kernels refuse them.
constexpr int kRemapDontUnmap = 4;
constexpr int kAdvisePopulateRead = 22;
constexpr int kReserved = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

// Ranges are aligned to huge pages, so that the kernel moves whole page tables and not each entry.
uint64_t StrideOf(uint64_t size) {
  return (size + kHugePageBytes - 1) / kHugePageBytes * kHugePageBytes;
}
uint64_t ReservedFor(uint64_t size) { return 3 * StrideOf(size) + kHugePageBytes; }

// Of an entry of /proc/self/pagemap: a page that is present or swapped out, and is no file's.
bool IsPrivateCopy(uint64_t entry) { return entry >> 62 != 0 && (entry >> 61 & 1) == 0; }

}  // namespace

void Overlay::Prepare(const Model& model) {
  // A cluster's result is in pieces.
  if (!model.handle_->splitter) model.handle_->result_segments = SegmentPool::ForOwnUse();
}

std::shared_ptr<Overlay> Overlay::Of(std::span<const Bytes> variables) {
  std::vector<Place> places;
  if (variables.empty()) return nullptr;
  UseResultAt(variables.front().data(), [&](const SegmentPool::Rental& rental) {
    places = PlacesIn(*rental.segment, variables);
  });
  uint64_t used = 0;
  uint64_t size = 0;
  for (const Place& place : places) {
    used += place.size;
    size = std::max(size, place.offset + place.size);
  }
  // What lies between them, such as a frozen base, would take memory too.
  if (used < std::max(kLeastMappedBytes, size / 2)) return nullptr;
  const uint64_t page = sysconf(_SC_PAGESIZE);
  size = (size + page - 1) / page * page;
  void* const ranges = mmap(nullptr, ReservedFor(size), PROT_NONE, kReserved, -1, 0);
  if (ranges == MAP_FAILED) return nullptr;
  std::shared_ptr<Overlay> overlay(
      new Overlay(static_cast<std::byte*>(ranges), size, std::move(places)));

  // An emulator or a sandbox may have a page table that says nothing.
  if (!overlay->Show(variables) || overlay->WrittenShare() > 0) return nullptr;
  volatile std::byte* const first = overlay->Range(kShown);
  *first = *first;
  if (overlay->WrittenShare() == 0 || madvise(overlay->Range(kShown), page, MADV_DONTNEED) != 0)
    return nullptr;
  return overlay;
}

Overlay::Overlay(std::byte* ranges, uint64_t size, std::vector<Place> places)
    : ranges_(ranges),
      size_(size),
      places_(std::move(places)),
      page_table_(open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC)) {}

Overlay::~Overlay() { munmap(ranges_, ReservedFor(size_)); }

// Empty unless they are all in it.
std::vector<Overlay::Place> Overlay::PlacesIn(const wire::Segment& segment,
                                              std::span<const Bytes> variables) {
  std::vector<Place> places;
  places.reserve(variables.size());
  for (const Bytes bytes : variables) {
    const uint64_t offset =
        reinterpret_cast<uintptr_t>(bytes.data()) - reinterpret_cast<uintptr_t>(segment.data());
    if (offset > segment.size() || bytes.size() > segment.size() - offset) return {};
    places.push_back({offset, bytes.size()});
  }
  return places;
}

std::byte* Overlay::Range(int number) const {
  return ranges_ + -reinterpret_cast<uintptr_t>(ranges_) % kHugePageBytes +
         number * StrideOf(size_);
}

// 1 if it cannot tell.
double Overlay::WrittenShare(int range) const {
  const uint64_t page = sysconf(_SC_PAGESIZE);
  const uint64_t first = reinterpret_cast<uintptr_t>(Range(range)) / page;
  std::vector<uint64_t> entries(size_ / page);
  const std::span<std::byte> bytes = std::as_writable_bytes(std::span(entries));
  const auto at = static_cast<off_t>(first * sizeof(uint64_t));
  if (pread(page_table_.number(), bytes.data(), bytes.size(), at) != std::ssize(bytes)) return 1;
  return static_cast<double>(std::ranges::count_if(entries, IsPrivateCopy)) /
         static_cast<double>(entries.size());
}

bool Overlay::Map(const wire::Segment& segment, int range) const {
  if (mmap(Range(range), size_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE,
           segment.file().number(), 0) == MAP_FAILED) {
    return false;
  }
  madvise(Range(range), size_, kAdvisePopulateRead);
  return true;
}

// `from` stays mapped, so that no reader finds a hole.
bool Overlay::Move(int from, int to) const {
  return mremap(Range(from), size_, size_, MREMAP_MAYMOVE | MREMAP_FIXED | kRemapDontUnmap,
                Range(to)) != MAP_FAILED;
}

void Overlay::Unmap(int range) const {
  GP_CHECK(mmap(Range(range), size_, PROT_NONE, kReserved | MAP_FIXED, -1, 0) != MAP_FAILED);
}

void Overlay::Unpark() {
  parked_id_ = 0;
  Unmap(parked_in_);
}

std::vector<size_t> Overlay::DifferingFrom(const std::byte* result) const {
  std::vector<size_t> differing;
  for (size_t i = 0; i < places_.size(); ++i) {
    if (!shown_ || std::memcmp(address(i), result + places_[i].offset, places_[i].size) != 0)
      differing.push_back(i);
  }
  return differing;
}

std::vector<size_t> Overlay::Replace(const SegmentPool::Rental& rental) {
  const wire::Segment& segment = *rental.segment;
  const int coming = parked_in_;
  // A segment that is filled here is mapped already, and parked pages would count once more in the
  // process's resident size.
  const bool is_parked = std::exchange(parked_id_, 0) == segment.id() ||
                         (!rental.is_filled_here && Map(segment, coming));
  std::vector<size_t> differing = DifferingFrom(is_parked ? Range(coming) : segment.data());
  parked_in_ = 1 - coming;
  if (is_parked && shown_ && Move(kShown, parked_in_) && WrittenShare(parked_in_) == 0) {
    parked_id_ = shown_id_;
  } else {
    Unmap(parked_in_);
  }
  // It fails only if the process is out of memory, and the caller's variables would then be gone.
  GP_CHECK((is_parked && Move(coming, kShown)) || Map(segment, kShown));
  Unmap(coming);
  shown_id_ = segment.id();
  return differing;
}

std::optional<std::vector<size_t>> Overlay::Show(std::span<const Bytes> variables) {
  if (variables.size() != places_.size()) return std::nullopt;
  std::optional<std::vector<size_t>> differing;
  std::shared_ptr<std::byte> result =
      UseResultAt(variables.front().data(), [&](const SegmentPool::Rental& rental) {
        if (PlacesIn(*rental.segment, variables) == places_) differing = Replace(rental);
      });
  if (differing) shown_ = std::move(result);
  return differing;
}

}  // namespace gradpool::client
