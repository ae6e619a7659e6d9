// Safetensors files whose metadata has a checksum for each tensor.
#pragma once

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "checkpoint/documents.h"
#include "gradpool/tensor.h"

namespace gradpool::checkpoint {

// Lays the tensors, which may be outlines, end to end with each one aligned. No metadata.
Header LayOut(const NamedTensors& tensors);
// All that comes before the tensors' bytes in a file.
absl::StatusOr<std::string> Preamble(const Header& header);

// Writes and syncs a new file in the folder `part`, and lets go of each tensor once it is written.
absl::StatusOr<FileEntry> WriteTensorFile(const std::string& part, uint64_t number,
                                          NamedTensors tensors);

// A file whose header has been read and found sound. It keeps no descriptor open.
class TensorFile {
 public:
  static absl::StatusOr<TensorFile> Open(const std::string& part, const FileEntry& entry);

  const std::string& path() const { return path_; }
  const Header& header() const { return header_; }

  // An exclusive tensor. DataLoss if there is none of that key, or its checksum differs.
  absl::StatusOr<Tensor> Read(const std::string& key) const;
  absl::StatusOr<NamedTensors> ReadAll() const;
  // Checks every checksum, in little memory.
  absl::Status Verify() const;

 private:
  TensorFile() = default;
  // Into `out`, or if that is null nowhere.
  absl::Status Scan(const std::string& key, std::byte* out) const;

  std::string path_;
  Header header_;
  uint64_t start_ = 0;  // Of the tensors' bytes.
};

}  // namespace gradpool::checkpoint
