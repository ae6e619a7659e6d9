#include "checkpoint/reader.h"

#include <algorithm>
#include <memory>
#include <utility>

#include "base/status.h"
#include "base/text/text.h"
#include "checkpoint/checksum.h"
#include "checkpoint/file.h"
#include "checkpoint/layout.h"

namespace gradpool::checkpoint {
namespace {

template <typename Entries>
Steps StepsOf(const Entries& entries) {
  Steps steps;
  for (const auto& [name, entry] : entries) steps[name] = entry.step;
  return steps;
}

bool HaveSameForms(const ModelSpec& a, const ModelSpec& b) {
  const auto same_name = [](const auto& x, const auto& y) { return x.first == y.first; };
  return std::ranges::equal(a.tables, b.tables, same_name) &&
         std::ranges::equal(a.variables, b.variables, [&](const auto& x, const auto& y) {
           return same_name(x, y) && x.second.dtype() == y.second.dtype() &&
                  x.second.shape() == y.second.shape();
         });
}

}  // namespace

absl::StatusOr<std::optional<std::string>> ReadManifestText(const std::string& checkpoint) {
  const std::string path = ManifestPath(checkpoint);
  GP_ASSIGN_OR_RETURN(const bool exists, Exists(path));
  if (!exists) return std::nullopt;
  const absl::StatusOr<File> file = File::Open(path);
  // It may have been pruned just now.
  if (!file.ok() && !Exists(path).value_or(true)) return std::nullopt;
  GP_RETURN_IF_ERROR(file.status());
  return WithinMemory(path, [&] { return file->ReadText(0, file->size()); });
}

std::string Reader::PathOf(int shard) const { return PartPath(checkpoint_, {shard, shards()}); }

absl::StatusOr<Part> Reader::ReadPart(int shard) const {
  GP_ASSIGN_OR_RETURN(const bool exists, Exists(PathOf(shard)));
  if (!exists)
    return Failure(absl::StatusCode::kNotFound, "%s is missing", QuotePath(PathOf(shard)));
  const std::string path = PartDocumentPath(PathOf(shard));
  const Seal& seal = manifest_.parts[shard];
  GP_ASSIGN_OR_RETURN(const File file, File::Open(path));
  if (file.size() != seal.bytes) {
    return Damaged(path, absl::StrFormat("it has %d bytes of %d", file.size(), seal.bytes));
  }
  GP_ASSIGN_OR_RETURN(const std::string text, file.ReadText(0, file.size()));
  if (Checksum::Of(text) != seal.checksum) return Damaged(path, "its checksum does not match");
  GP_ASSIGN_OR_RETURN(Part part, ParsePart(text, path));
  if (StepsOf(part.models) != manifest_.models ||
      StepsOf(part.accumulators) != (shard == 0 ? manifest_.accumulators : Steps())) {
    return Damaged(path, "its names and steps are not the manifest's");
  }
  return part;
}

absl::StatusOr<uint64_t> Reader::Verify(int shard) const {
  return WithinMemory(PathOf(shard), [&]() -> absl::StatusOr<uint64_t> {
    GP_ASSIGN_OR_RETURN(const Part part, ReadPart(shard));
    std::vector<FileEntry> files;
    for (const auto& [name, model] : part.models) {
      files.insert(files.end(), model.files.begin(), model.files.end());
      for (const auto& [table, layers] : model.tables) {
        for (const Layer& layer : layers)
          files.insert(files.end(), layer.files.begin(), layer.files.end());
      }
    }
    for (const auto& [name, accumulator] : part.accumulators) {
      if (accumulator.sum) files.push_back(*accumulator.sum);
    }
    uint64_t bytes = manifest_.parts[shard].bytes;
    for (const FileEntry& entry : files) {
      GP_ASSIGN_OR_RETURN(const TensorFile file, TensorFile::Open(PathOf(shard), entry));
      GP_RETURN_IF_ERROR(file.Verify());
      bytes += entry.bytes;
    }
    return bytes;
  });
}

absl::Status Reader::LoadAll() {
  parts_.clear();
  for (int shard = 0; shard < shards(); ++shard) {
    absl::StatusOr<Part> part = ReadPart(shard);
    if (absl::IsNotFound(part.status())) {
      return Failure(absl::StatusCode::kNotFound,
                     "this needs the parts of all %d shards that wrote the checkpoint, but %s. "
                     "Copy those shards' folders together into one",
                     shards(), part.status().message());
    }
    GP_ASSIGN_OR_RETURN(parts_[shard], std::move(part));
    for (const auto& [name, model] : parts_[shard].models) {
      if (HaveSameForms(model.spec, EntryOf(name).spec)) continue;
      return Damaged(PartDocumentPath(PathOf(shard)), Quote(name) + " is not shard 0's model");
    }
  }
  return absl::OkStatus();
}

const ModelEntry& Reader::EntryOf(const std::string& model) const {
  return parts_.begin()->second.models.at(model);
}

absl::StatusOr<std::map<std::string, std::vector<SavedPiece>>> Reader::VariablesOf(
    const std::string& model) const {
  std::map<std::string, std::vector<SavedPiece>> variables;
  for (const auto& [shard, part] : parts_) {
    const ModelEntry& entry = part.models.at(model);
    for (const auto& [name, range] : entry.pieces) variables[name].push_back({range});
    for (const FileEntry& file_entry : entry.files) {
      GP_ASSIGN_OR_RETURN(TensorFile opened, TensorFile::Open(PathOf(shard), file_entry));
      const auto file = std::make_shared<const TensorFile>(std::move(opened));
      for (const auto& [key, tensor] : file->header().tensors) {
        const size_t slash = key.find('/');
        const std::string name = slash == std::string::npos ? "" : key.substr(slash + 1);
        if (!entry.pieces.contains(name)) {
          return Damaged(file->path(), "tensor " + Quote(key) + " is no variable's");
        }
        variables[name].back().files[key.substr(0, slash)] = file;
      }
    }
  }
  return variables;
}

std::vector<TableFiles> Reader::FilesOf(const std::string& model, const std::string& table) const {
  std::vector<TableFiles> files;
  files.reserve(parts_.size());
  for (const auto& [shard, part] : parts_)
    files.push_back({PathOf(shard), part.models.at(model).tables.at(table)});
  return files;
}

absl::StatusOr<int64_t> Reader::CountRows(const std::string& model,
                                          const std::string& table) const {
  const RowBatches batches = ReadTable(FilesOf(model, table), Shard());
  for (int64_t count = 0;;) {
    GP_ASSIGN_OR_RETURN(const std::optional<TableRows> rows, batches());
    if (!rows) return count;
    count += rows->ids.size();
  }
}

absl::StatusOr<SavedModel> Reader::ReadModel(const std::string& name, Shard shard) const {
  const ModelEntry& entry = EntryOf(name);
  SavedModel model = {.spec = entry.spec, .step = entry.step};
  GP_ASSIGN_OR_RETURN(auto saved, VariablesOf(name));
  for (const auto& [variable, range] : PiecesOf(model.spec, shard)) {
    GP_ASSIGN_OR_RETURN(NamedTensors tensors,
                        ReadPiece(variable, model.spec.variables.at(variable), saved[variable],
                                  range, /*with_state=*/true));
    model.variables[variable] = std::move(tensors.extract(kValueRole).mapped());
    if (!tensors.empty()) model.optimizer_state[variable] = std::move(tensors);
  }
  for (const auto& [table, options] : model.spec.tables) {
    model.tables[table] = ReadTable(FilesOf(name, table), shard);
  }
  if (shard.index != 0) return model;

  absl::StatusOr<Claims> claims = Claims::From(entry.claimed, entry.work);
  if (!claims.ok()) {
    return Damaged(PartDocumentPath(PathOf(0)), std::string(claims.status().message()));
  }
  model.job = {entry.has_stepped,  entry.accepted, entry.stale,  entry.lease_holders,
               *std::move(claims), entry.data,     entry.extras, entry.starting_hyperparameters,
               entry.set_at,       entry.origin,   entry.norms};
  return model;
}

absl::StatusOr<SavedAccumulator> Reader::ReadAccumulator(const AccumulatorEntry& entry) const {
  SavedAccumulator saved = {.sparse = entry.sparse,
                            .spec = entry.spec,
                            .step = entry.step,
                            .count = entry.count,
                            .accepted = entry.accepted,
                            .stale = entry.stale};
  if (!entry.sum) return saved;
  GP_ASSIGN_OR_RETURN(const TensorFile file, TensorFile::Open(PathOf(0), *entry.sum));
  GP_ASSIGN_OR_RETURN(saved.sum, file.Read(kSumKey));
  if (!saved.sparse) return saved;
  GP_ASSIGN_OR_RETURN(saved.indices, file.Read(kIndicesKey));
  GP_ASSIGN_OR_RETURN(saved.row_counts, file.Read(kRowCountsKey));
  return saved;
}

absl::StatusOr<Contents> Reader::ReadShare(Shard shard, const std::string& only) {
  return WithinMemory(checkpoint_, [&]() -> absl::StatusOr<Contents> {
    // A shard needs no other's part, unless it is to hold something other than what it saved.
    parts_.clear();
    if (shard.count == shards()) {
      GP_ASSIGN_OR_RETURN(parts_[shard.index], ReadPart(shard.index));
    }
    if (parts_.empty() || std::ranges::any_of(parts_[shard.index].models, [&](const auto& model) {
          return model.second.pieces != PiecesOf(model.second.spec, shard);
        })) {
      GP_RETURN_IF_ERROR(LoadAll());
    }
    Contents contents;
    for (const auto& [name, step] : manifest_.models) {
      if (!only.empty() && name != only) continue;
      absl::StatusOr<SavedModel> model = ReadModel(name, shard);
      GP_RETURN_IF_ERROR(WithContext(model.status(), "model " + Quote(name)));
      contents.models[name] = *std::move(model);
    }
    if (shard.index != 0) return contents;
    for (const auto& [name, entry] : parts_.at(0).accumulators) {
      if (!only.empty() && name != only) continue;
      GP_ASSIGN_OR_RETURN(contents.accumulators[name], ReadAccumulator(entry));
    }
    return contents;
  });
}

}  // namespace gradpool::checkpoint
