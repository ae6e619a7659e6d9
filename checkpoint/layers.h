// A table's files, which a checkpoint shares with the one before as far as it can.
//
// The shared files are hard links. So every checkpoint's folder is complete by itself, and removing
// one takes nothing from any other.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "checkpoint/documents.h"
#include "model/saved.h"
#include "spec/placement.h"

namespace gradpool::checkpoint {

// A table as some part has it.
struct TableFiles {
  std::string part;  // The folder.
  std::vector<Layer> layers;
  uint64_t verified = 0;  // Files are verified in turns, and this counts the turns.
};
// By TableIncrement::snapshot.
using TablesOnDisk = std::map<uint64_t, TableFiles>;

// Writes a table into `part`, with file numbers from `next_file` on. If `base` is not null, it has
// the increment's base, and the result builds on that unless the files are damaged, cannot be
// linked or would take too long to restore.
absl::StatusOr<TableFiles> WriteTable(const std::string& part, uint64_t& next_file,
                                      const RowBatches& whole, const TableIncrement& increment,
                                      const TableFiles* base);

// The rows and sightings of `shard`, each once, from the parts that have the table.
RowBatches ReadTable(std::vector<TableFiles> parts, Shard shard);

}  // namespace gradpool::checkpoint
