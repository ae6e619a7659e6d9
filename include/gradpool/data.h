// What a model's ledger knows of the data that it is trained on.
#pragma once

#include <cstdint>
#include <vector>

namespace gradpool {

// All workers that use one name must agree on this.
struct Dataset {
  int64_t size = 0;  // The number of samples, or for a stream of files.
  int64_t batch_size = 1;
  bool shuffle = true;  // For a stream, the order of its files.
  uint64_t seed = 0;
  bool drop_last = false;  // Leaves out an epoch's short batch.
  bool is_stream = false;  // The files are read from their starts, and their lengths are not known.

  bool operator==(const Dataset&) const = default;
};

// The numbers [begin, end).
struct Interval {
  int64_t begin = 0;
  int64_t end = 0;

  bool operator==(const Interval&) const = default;
};

// The positions [begin, end) in the order in which an epoch has the samples.
struct Span {
  int64_t epoch = 0;
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
  bool operator==(const Span&) const = default;
};

// What a model's weights have been trained on, of one dataset.
struct DataState {
  Dataset dataset;
  std::vector<Interval> epochs;  // Those that have been begun.
  std::vector<Span> lacking;     // What those still lack.
  int64_t finished_at = 0;       // The step at which the latest epoch was finished.

  bool operator==(const DataState&) const = default;
};

struct EpochCount {
  int64_t finished = 0;    // Epochs that have been begun and lack nothing.
  int64_t step = 0;        // At which the latest was finished.
  int64_t unfinished = 0;  // Epochs that have been begun and lack something.
  int64_t lacking = 0;     // The samples that those lack. It is 0 for a stream, which cannot tell.

  bool operator==(const EpochCount&) const = default;
};

}  // namespace gradpool
