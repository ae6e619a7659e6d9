#include "checkpoint/layers.h"

#include <algorithm>
#include <memory>
#include <optional>

#include "absl/container/flat_hash_set.h"
#include "base/status.h"
#include "base/text/log.h"
#include "checkpoint/file.h"
#include "checkpoint/layout.h"
#include "checkpoint/reader.h"
#include "checkpoint/tensor_file.h"
#include "model/tables/bulk.h"
#include "model/tables/id_hash.h"
#include "spec/tables.h"

namespace gradpool::checkpoint {
namespace {

using IdSet = absl::flat_hash_set<int64_t, IdHash>;

// So much of the files that a table keeps is read again at each checkpoint. Damage would otherwise
// be handed on to every later one, and show only at a restore.
constexpr uint64_t kVerifiedBytes = uint64_t{16} << 20;

// The contents of one file.
struct TableFile {
  TableRows rows;
  std::vector<int64_t> removed;
};

absl::StatusOr<TableFile> ReadTableFile(const TensorFile& file) {
  TableFile contents;
  NamedTensors& state = contents.rows.state;
  GP_ASSIGN_OR_RETURN(state, file.ReadAll());
  const auto ids = state.extract(kIdsKey);
  const auto values = state.extract(kValuesKey);
  if (!ids || !values) return Damaged(file.path(), "it has no ids or no values");
  contents.rows.ids = ids.mapped();
  contents.rows.values = values.mapped();
  if (const auto removed = state.extract(kRemovedKey)) {
    if (removed.mapped().dtype() != DType::kInt64)
      return Damaged(file.path(), "its removed ids are not int64");
    const auto all = removed.mapped().values<int64_t>();
    contents.removed.assign(all.begin(), all.end());
  }
  return contents;
}

absl::StatusOr<FileEntry> WriteTableFile(const std::string& part, uint64_t number,
                                         TableFile contents) {
  NamedTensors& tensors = contents.rows.state;
  tensors[kIdsKey] = std::move(contents.rows.ids);
  tensors[kValuesKey] = std::move(contents.rows.values);
  if (!contents.removed.empty()) tensors[kRemovedKey] = Tensor::Vector(contents.removed);
  return WriteTensorFile(part, number, std::move(tensors));
}

absl::StatusOr<Layer> WriteLayer(const std::string& part, uint64_t& next_file,
                                 const RowBatches& batches, std::vector<int64_t> removed) {
  Layer layer;
  while (true) {
    GP_ASSIGN_OR_RETURN(std::optional<TableRows> rows, batches());
    if (!rows) return layer;
    GP_ASSIGN_OR_RETURN(
        layer.files.emplace_back(),
        WriteTableFile(part, next_file++, {*std::move(rows), std::exchange(removed, {})}));
  }
}

// A restore reads all the layers. With up to half as much again as the table has, it takes less
// than twice as long as from one. Each layer counts for something, so that they stay few, and so
// that a small table is simply written anew.
bool IsWorthBuildingOn(const TableFiles& base, const TableIncrement& increment) {
  const uint64_t layer_bytes = std::max<uint64_t>(16 << 10, increment.whole_bytes / 512);
  uint64_t bytes = increment.bytes + (base.layers.size() + 1) * layer_bytes;
  for (const Layer& layer : base.layers) {
    for (const FileEntry& file : layer.files) bytes += file.bytes;
  }
  return bytes <= increment.whole_bytes / 2 * 3;
}

absl::Status VerifyInTurn(TableFiles& table) {
  std::vector<FileEntry> files;
  for (const Layer& layer : table.layers)
    files.insert(files.end(), layer.files.begin(), layer.files.end());
  for (uint64_t done = 0, bytes = 0; done < files.size() && bytes < kVerifiedBytes; ++done) {
    const FileEntry& entry = files[table.verified++ % files.size()];
    GP_ASSIGN_OR_RETURN(const TensorFile file, TensorFile::Open(table.part, entry));
    GP_RETURN_IF_ERROR(file.Verify());
    bytes += entry.bytes;
  }
  return absl::OkStatus();
}

absl::StatusOr<bool> MentionsAny(const TensorFile& file, const IdSet& ids) {
  for (const auto& [key, width] : {std::pair<const char*, int64_t>{kIdsKey, 1},
                                   {kRemovedKey, 1},
                                   {kSightingsName, kSightingsWidth}}) {
    if (ids.empty() || !file.header().tensors.contains(key)) continue;
    GP_ASSIGN_OR_RETURN(const Tensor mentioned, file.Read(key));
    for (int64_t i = 0; i < mentioned.size(); i += width) {
      if (ids.contains(mentioned.values<int64_t>()[i])) return true;
    }
  }
  return false;
}

// Links a file of `from` into `part`, or writes it there without the `deleted`.
absl::StatusOr<FileEntry> CarryOver(const std::string& from, FileEntry entry,
                                    const std::string& part, uint64_t number,
                                    const IdSet& deleted) {
  GP_ASSIGN_OR_RETURN(const TensorFile file, TensorFile::Open(from, entry));
  GP_ASSIGN_OR_RETURN(const bool has_deleted, MentionsAny(file, deleted));
  if (!has_deleted) {
    GP_RETURN_IF_ERROR(Link(file.path(), TensorFilePath(part, number)));
    entry.number = number;
    return entry;
  }
  GP_ASSIGN_OR_RETURN(TableFile contents, ReadTableFile(file));
  GP_ASSIGN_OR_RETURN(contents.rows,
                      FilterRows(contents.rows, [&](int64_t id) { return !deleted.contains(id); }));
  std::erase_if(contents.removed, [&](int64_t id) { return deleted.contains(id); });
  return WriteTableFile(part, number, std::move(contents));
}

absl::StatusOr<TableFiles> CarryOver(TableFiles table, const std::string& part, uint64_t& next_file,
                                     const IdSet& deleted) {
  GP_RETURN_IF_ERROR(VerifyInTurn(table));
  for (Layer& layer : table.layers) {
    for (FileEntry& entry : layer.files) {
      GP_ASSIGN_OR_RETURN(entry, CarryOver(table.part, entry, part, next_file++, deleted));
    }
  }
  table.part = part;
  return table;
}

// Goes through a part's layers from the last to the first, and passes over the ids that a later
// one has a record of.
class LayerReader {
 public:
  explicit LayerReader(TableFiles table) : table_(std::move(table)) {}

  const std::string& part() const { return table_.part; }

  absl::StatusOr<std::optional<TableRows>> Next(Shard shard) {
    std::vector<Layer>& layers = table_.layers;
    while (!layers.empty() && next_file_ == layers.back().files.size()) {
      has_all_sightings_ |= layers.back().has_all_sightings;
      is_last_layer_ = false;
      later_.insert(in_this_layer_.begin(), in_this_layer_.end());
      in_this_layer_ = {};
      layers.pop_back();
      next_file_ = 0;
    }
    if (layers.empty()) return std::nullopt;
    GP_ASSIGN_OR_RETURN(const TensorFile file,
                        TensorFile::Open(table_.part, layers.back().files[next_file_++]));
    GP_ASSIGN_OR_RETURN(TableFile contents, ReadTableFile(file));
    std::erase_if(contents.rows.state, [&](const auto& entry) {
      return IsTallyName(entry.first) ? !is_last_layer_
                                      : has_all_sightings_ && entry.first == kSightingsName;
    });
    absl::StatusOr<TableRows> rows = FilterRows(contents.rows, [&](int64_t id) {
      return !later_.contains(id) &&
             (shard.count == 1 || ShardOfId(id, shard.count) == shard.index);
    });
    if (!rows.ok()) return Damaged(file.path(), std::string(rows.status().message()));
    if (layers.size() > 1) NoteRecords(*rows, contents.removed);
    return *std::move(rows);
  }

 private:
  void NoteRecords(const TableRows& rows, const std::vector<int64_t>& removed) {
    std::ranges::copy(rows.ids.values<int64_t>(), std::back_inserter(in_this_layer_));
    std::ranges::copy(removed, std::back_inserter(in_this_layer_));
    if (!rows.state.contains(kSightingsName)) return;
    const auto sightings = rows.state.at(kSightingsName).values<int64_t>();
    for (size_t i = 0; i < sightings.size(); i += kSightingsWidth)
      in_this_layer_.push_back(sightings[i]);
  }

  TableFiles table_;  // With the layers that are left.
  size_t next_file_ = 0;
  bool is_last_layer_ = true;
  bool has_all_sightings_ = false;  // From the layers that have been read.
  IdSet later_;
  std::vector<int64_t> in_this_layer_;
};

}  // namespace

absl::StatusOr<TableFiles> WriteTable(const std::string& part, uint64_t& next_file,
                                      const RowBatches& whole, const TableIncrement& increment,
                                      const TableFiles* base) {
  if (base != nullptr && IsWorthBuildingOn(*base, increment)) {
    const uint64_t first_file = next_file;
    const IdSet deleted(increment.deleted.begin(), increment.deleted.end());
    absl::StatusOr<TableFiles> table = CarryOver(*base, part, next_file, deleted);
    if (table.ok() && increment.is_empty) return table;
    if (table.ok()) {
      std::vector<int64_t> removed = increment.removed;
      std::erase_if(removed, [&](int64_t id) { return deleted.contains(id); });
      GP_ASSIGN_OR_RETURN(table->layers.emplace_back(),
                          WriteLayer(part, next_file, increment.batches, std::move(removed)));
      table->layers.back().has_all_sightings = increment.has_all_sightings;
      return table;
    }
    // The folder of a checkpoint that failed is gone, which is no news.
    if (Exists(base->part).value_or(true)) {
      Log(absl::IsDataLoss(table.status()) ? LogLevel::kError : LogLevel::kInfo,
          absl::StrFormat("%s, so its table is written anew", table.status().message()));
    }
    while (next_file > first_file) GP_RETURN_IF_ERROR(Remove(TensorFilePath(part, --next_file)));
  }
  GP_ASSIGN_OR_RETURN(Layer layer, WriteLayer(part, next_file, whole, {}));
  layer.has_all_sightings = true;
  return TableFiles{part, {std::move(layer)}};
}

RowBatches ReadTable(std::vector<TableFiles> parts, Shard shard) {
  const auto unread = std::make_shared<std::vector<LayerReader>>();
  for (auto part = parts.rbegin(); part != parts.rend(); ++part)
    unread->emplace_back(std::move(*part));
  return [unread, shard]() -> absl::StatusOr<std::optional<TableRows>> {
    for (; !unread->empty(); unread->pop_back()) {
      LayerReader& reader = unread->back();
      GP_ASSIGN_OR_RETURN(std::optional<TableRows> rows,
                          WithinMemory(reader.part(), [&] { return reader.Next(shard); }));
      if (rows) return rows;
    }
    return std::nullopt;
  };
}

}  // namespace gradpool::checkpoint
