#include "checkpoint/tensor_file.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>
#include <vector>

#include "base/status.h"
#include "base/text/text.h"
#include "checkpoint/checksum.h"
#include "checkpoint/file.h"
#include "checkpoint/layout.h"

namespace gradpool::checkpoint {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian");

// Small enough to be still in the cache when it is summed.
constexpr size_t kChunkBytes = size_t{1} << 20;
constexpr size_t kLengthBytes = sizeof(uint64_t);

std::string ChecksumKey(const std::string& key) { return "xxh3:" + key; }

// Whether the tensors fill `bytes` with no gap and no overlap, so that every byte is checked.
bool Fills(const Header& header, uint64_t bytes) {
  std::vector<std::pair<uint64_t, uint64_t>> extents;
  extents.reserve(header.tensors.size());
  for (const auto& [key, entry] : header.tensors) {
    extents.emplace_back(entry.begin, entry.outline.byte_size());
  }
  std::ranges::sort(extents);
  uint64_t end = 0;
  for (const auto& [begin, size] : extents) {
    if (begin != end || size > bytes - end) return false;
    end += size;
  }
  return end == bytes;
}

}  // namespace

Header LayOut(const NamedTensors& tensors) {
  Header header;
  uint64_t end = 0;
  for (size_t element = sizeof(double); element > 0; element /= 2) {
    for (const auto& [key, tensor] : tensors) {
      if (SizeOf(tensor.dtype()) != element) continue;
      header.tensors[key] = {Tensor::Outline(tensor.dtype(), tensor.shape()), end};
      end += tensor.byte_size();
    }
  }
  return header;
}

absl::StatusOr<std::string> Preamble(const Header& header) {
  GP_ASSIGN_OR_RETURN(std::string text, ToText(header));
  const uint64_t length = (text.size() + kLengthBytes - 1) / kLengthBytes * kLengthBytes;
  text.resize(length, ' ');
  return std::string(reinterpret_cast<const char*>(&length), kLengthBytes) + text;
}

absl::StatusOr<FileEntry> WriteTensorFile(const std::string& part, uint64_t number,
                                          NamedTensors tensors) {
  // The header is written last, and its length does not depend on the checksums' digits.
  Header header = LayOut(tensors);
  for (const auto& [key, tensor] : tensors) {
    GP_CHECK(!tensor.is_outline());
    header.metadata[ChecksumKey(key)].assign(kChecksumDigits, '0');
  }
  GP_ASSIGN_OR_RETURN(std::string preamble, Preamble(header));
  GP_ASSIGN_OR_RETURN(const File file, File::Create(TensorFilePath(part, number)));
  uint64_t bytes = preamble.size();
  for (const auto& [key, entry] : header.tensors) {
    const Tensor tensor = std::move(tensors.extract(key).mapped());
    Checksum checksum;
    for (size_t at = 0; at < tensor.byte_size(); at += kChunkBytes) {
      const std::span chunk(tensor.data() + at, std::min(kChunkBytes, tensor.byte_size() - at));
      checksum.Add(chunk);
      GP_RETURN_IF_ERROR(file.Write(preamble.size() + entry.begin + at, chunk));
    }
    header.metadata[ChecksumKey(key)] = checksum.digits();
    bytes += tensor.byte_size();
  }
  GP_ASSIGN_OR_RETURN(preamble, Preamble(header));
  GP_RETURN_IF_ERROR(file.Write(0, preamble));
  GP_RETURN_IF_ERROR(file.Sync());
  return FileEntry{number, bytes, Checksum::Of(preamble)};
}

absl::StatusOr<TensorFile> TensorFile::Open(const std::string& part, const FileEntry& entry) {
  TensorFile opened;
  const std::string& path = opened.path_ = TensorFilePath(part, entry.number);
  GP_ASSIGN_OR_RETURN(const File file, File::Open(path));
  if (file.size() != entry.bytes) {
    return Damaged(path, absl::StrFormat("it has %d bytes of %d", file.size(), entry.bytes));
  }
  uint64_t length = 0;
  GP_RETURN_IF_ERROR(file.Read(0, std::as_writable_bytes(std::span(&length, 1))));
  if (length > file.size() - kLengthBytes) return Damaged(path, "its header runs past its end");
  opened.start_ = kLengthBytes + length;
  GP_ASSIGN_OR_RETURN(const std::string preamble, file.ReadText(0, opened.start_));
  if (Checksum::Of(preamble) != entry.checksum) {
    return Damaged(path, "the checksum of its header does not match");
  }
  GP_ASSIGN_OR_RETURN(opened.header_,
                      ParseHeader(std::string_view(preamble).substr(kLengthBytes), path));
  if (!Fills(opened.header_, file.size() - opened.start_)) {
    return Damaged(path, "its tensors do not fill it");
  }
  return opened;
}

absl::Status TensorFile::Scan(const std::string& key, std::byte* out) const {
  const Header::Entry& entry = header_.tensors.at(key);
  const size_t bytes = entry.outline.byte_size();
  GP_ASSIGN_OR_RETURN(const File file, File::Open(path_));
  std::vector<std::byte> scratch(out == nullptr ? std::min(bytes, kChunkBytes) : 0);
  Checksum checksum;
  for (size_t at = 0; at < bytes; at += kChunkBytes) {
    const std::span chunk(out == nullptr ? scratch.data() : out + at,
                          std::min(kChunkBytes, bytes - at));
    GP_RETURN_IF_ERROR(file.Read(start_ + entry.begin + at, chunk));
    checksum.Add(chunk);
  }
  const auto wanted = header_.metadata.find(ChecksumKey(key));
  if (wanted != header_.metadata.end() && wanted->second == checksum.digits()) {
    return absl::OkStatus();
  }
  return Damaged(path_, absl::StrFormat("the checksum of tensor %s does not match", Quote(key)));
}

absl::StatusOr<Tensor> TensorFile::Read(const std::string& key) const {
  const auto entry = header_.tensors.find(key);
  if (entry == header_.tensors.end()) return Damaged(path_, "it has no tensor " + Quote(key));
  const Tensor& outline = entry->second.outline;
  Tensor tensor = Tensor::Uninitialized(outline.dtype(), outline.shape());
  GP_RETURN_IF_ERROR(Scan(key, tensor.mutable_data()));
  if (tensor.dtype() == DType::kBool &&
      std::any_of(tensor.data(), tensor.data() + tensor.size(),
                  [](std::byte value) { return value > std::byte{1}; })) {
    return Damaged(path_, "tensor " + Quote(key) + " has a byte that is neither 0 nor 1");
  }
  return tensor;
}

absl::StatusOr<NamedTensors> TensorFile::ReadAll() const {
  NamedTensors tensors;
  for (const auto& [key, entry] : header_.tensors) {
    GP_ASSIGN_OR_RETURN(tensors[key], Read(key));
  }
  return tensors;
}

absl::Status TensorFile::Verify() const {
  for (const auto& [key, entry] : header_.tensors) GP_RETURN_IF_ERROR(Scan(key, nullptr));
  return absl::OkStatus();
}

}  // namespace gradpool::checkpoint
