// A model's tensors, into a share for each shard and back.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "client/row_routes.h"
#include "gradpool/results.h"
#include "spec/placement.h"

namespace gradpool::client {

// Split gives no value for what does not fit the model, and Join none for shares that do not fit
// together. Dense pieces share their elements with the whole. Immutable.
class Splitter {
 public:
  template <typename T>
  using Shares = std::optional<std::vector<T>>;

  // The ids of a lookup, as each shard is to be asked for them.
  struct Lookup {
    std::vector<NamedTensors> ids;
    std::map<std::string, std::pair<Shape, Routes>> tables;  // The shape of its rows, and theirs.
  };

  // The spec is valid.
  Splitter(const ModelSpec& spec, int shards);

  int shards() const { return placement_.shards(); }

  Shares<NamedTensors> Split(const NamedTensors& variables) const;
  // Each piece of a variable gets slices, if need be of no rows, so that all count the update.
  Shares<NamedGradients> Split(const NamedGradients& gradients) const;
  Shares<TableRows> Split(const std::string& table, const TableRows& rows) const;
  Shares<ModelState> Split(const ModelState& state) const;
  std::optional<Lookup> SplitLookup(const NamedTensors& ids) const;

  std::optional<NamedTensors> Join(const std::vector<NamedTensors>& shares) const;
  std::optional<NamedGradients> Join(const std::vector<NamedGradients>& shares) const;
  std::optional<ModelState> Join(const std::vector<ModelState>& shares) const;
  static std::optional<NamedTensors> JoinLookup(const Lookup& lookup,
                                                const std::vector<NamedTensors>& rows);

 private:
  const Placement::Cut* CutOf(const std::string& name) const;
  bool SplitTableSlices(const std::string& name, const IndexedSlices& slices,
                        std::vector<NamedGradients>& shares) const;

  std::map<std::string, Table> tables_;
  Placement placement_;
};

}  // namespace gradpool::client
