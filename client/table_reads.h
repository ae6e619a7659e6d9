// Reads tables in pages, between which the model takes its steps.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/connection.h"
#include "gradpool/v1/calls.pb.h"

namespace gradpool::client {

struct TableRequest {
  v1::RowsWanted rows;  // Its part, and whether with state.
  std::string cursor;   // As for Model::Changes.
};

struct TableResult {
  TableChanges changes;
  NamedTensors state;
};

struct TablesRead {
  std::map<std::string, TableResult> tables;
  std::vector<Answer> answers;  // To the last pull, which is of the step that the tables are at.
};

// Makes a pass over the rows, then one over those that have changed meanwhile, and so on with ever
// larger pages, until a pass takes only one. `pull` is what the first page of each pass rides with.
// The timeout is for each page.
absl::StatusOr<TablesRead> ReadTables(const Handle& handle, const v1::PullRequest& pull,
                                      const std::map<std::string, TableRequest>& tables,
                                      const CallOptions& options);

}  // namespace gradpool::client
