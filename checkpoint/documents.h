// The JSON documents of a checkpoint. docs/checkpoints.md specifies them.
//
// Each file is vouched for by the one above it: the manifest has its own checksum and those of the
// parts' documents, these have those of the safetensors headers, and a header has its tensors'.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "gradpool/spec.h"
#include "model/health/norm_watch.h"
#include "model/workers/claims.h"

namespace gradpool::checkpoint {

inline constexpr int64_t kFormatVersion = 3;

using Steps = std::map<std::string, int64_t>;
// By model. One that is created anew under its name has another origin.
using Origins = std::map<std::string, uint64_t>;

// What a file must be like.
struct Seal {
  uint64_t bytes = 0;
  std::string checksum;
};

struct Manifest {
  std::string tag;
  absl::Time written;
  Steps models;
  Steps accumulators;
  std::vector<Seal> parts;             // One for each shard.
  absl::Time since;                    // When the folder's first checkpoint was written.
  bool is_interim = false;             // It came before its time, for a creation or a deletion.
  std::vector<std::string> diverging;  // Of the models.
  Origins origins;
};

// What a shard tells shard 0 of the part that it has written.
struct Receipt {
  int64_t number = 0;
  int64_t shard = 0;
  int64_t shards = 0;
  Steps models;
  Steps accumulators;
  Seal part;
  std::vector<std::string> diverging;
  Origins origins;
};

// A safetensors file of a part. The checksum is its header's.
struct FileEntry {
  uint64_t number = 0;
  uint64_t bytes = 0;
  std::string checksum;
};

// Rows [begin, end) of a variable's elements, seen as an array of the shape `grid`.
struct Range {
  Shape grid;
  int64_t begin = 0;
  int64_t end = 0;

  bool operator==(const Range&) const = default;
};

// What one checkpoint wrote of a table. An id's record is its row, its count of sightings or its
// removal, in the last layer that has any of those.
struct Layer {
  std::vector<FileEntry> files;
  bool has_all_sightings = false;  // So that those of earlier layers no longer count.
};

struct ModelEntry {
  int64_t step = 0;
  ModelSpec spec;
  // The variables of which this part has some. No value if it has the whole.
  std::map<std::string, std::optional<Range>> pieces;
  std::vector<FileEntry> files;  // Of those, and of their optimizer's state.
  std::map<std::string, std::vector<Layer>> tables;

  bool has_stepped = false;
  int64_t accepted = 0;
  int64_t stale = 0;
  std::vector<std::string> lease_holders;
  Claims::Claimed claimed;
  std::map<std::string, Claims::Work> work;
  std::map<std::string, DataState> data;
  Extras extras;
  HyperparametersByGroup starting_hyperparameters;
  HyperparametersByGroup set_at;
  uint64_t origin = 0;
  NormLevel norms;
};

struct AccumulatorEntry {
  bool sparse = false;
  AccumulatorSpec spec;
  int64_t step = 0;
  int64_t count = 0;
  int64_t accepted = 0;
  int64_t stale = 0;
  std::optional<FileEntry> sum;
};

// What one shard saved.
struct Part {
  std::map<std::string, ModelEntry> models;
  std::map<std::string, AccumulatorEntry> accumulators;
};

// A safetensors header.
struct Header {
  struct Entry {
    Tensor outline;
    uint64_t begin = 0;        // Of its bytes, counted from the header's end.
    std::optional<Form> form;  // In an export: what to call the outline's bytes.
  };

  std::map<std::string, Entry> tensors;  // None is named kMetadataKey.
  std::map<std::string, std::string> metadata;
};

inline constexpr char kMetadataKey[] = "__metadata__";

// These fail with InvalidArgument for text that is not UTF-8.
absl::StatusOr<std::string> ToText(const Manifest& manifest);
absl::StatusOr<std::string> ToText(const Receipt& receipt);
absl::StatusOr<std::string> ToText(const Part& part);
absl::StatusOr<std::string> ToText(const Header& header);

// These take any bytes, and fail with DataLoss, naming `path`. Shapes have passed ByteSize, and
// specs are valid. A manifest of a newer format is FailedPrecondition.
absl::StatusOr<Manifest> ParseManifest(std::string_view text, const std::string& path);
absl::StatusOr<Receipt> ParseReceipt(std::string_view text);
absl::StatusOr<Part> ParsePart(std::string_view text, const std::string& path);
absl::StatusOr<Header> ParseHeader(std::string_view text, const std::string& path);

}  // namespace gradpool::checkpoint
