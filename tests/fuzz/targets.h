// What the fuzzers call, and the tests that replay tests/fuzz/corpus.
//
// Each takes any bytes, and says whether the product accepted them. A broken promise aborts. The
// inputs are mostly text, so that a person can read them and a mutation keeps their structure.
#pragma once

#include <string_view>

namespace gradpool::fuzz {

// The frames of one call, with a line "--" between them. Each is an ExchangeRequest or an
// ExchangeResponse in protobuf's text format, or else is taken as it is.
bool ReadChunks(std::string_view input);

// Lines that write a checkpoint with valid checksums, and then read it:
//
//   tensor KEY DTYPE DIMS VALUES   of the next file. The last two are lists like 2,3 or a comma.
//   file                           writes those tensors. Files count from 0 in each part.
//   header BYTES JSON              writes a file with this header and so many zeros
//   part JSON                      ends a shard's part. @N stands for the entry of file N.
//   manifest JSON                  @N stands for the seal of part N
//   receipt JSON | verify | export | restore SHARD SHARDS
bool ReadCheckpoint(std::string_view input);

// A Graph in protobuf's text format, or else the bytes as they are.
bool ReadGraph(std::string_view input);

}  // namespace gradpool::fuzz
