#include "checkpoint/writer.h"

#include <utility>

#include "base/status.h"
#include "base/text/text.h"
#include "checkpoint/checksum.h"
#include "checkpoint/file.h"
#include "checkpoint/layout.h"
#include "checkpoint/pieces.h"
#include "checkpoint/tensor_file.h"

namespace gradpool::checkpoint {
namespace {

// With the longest names, this keeps a header below the 100 MB that safetensors' own reader takes.
constexpr size_t kMostTensorsInFile = 4096;

class Writer {
 public:
  explicit Writer(const std::string& part) : part_(part) {}

  // Everything but the tables.
  absl::StatusOr<ModelEntry> WriteModel(SavedModel& model, Shard shard) {
    ModelEntry entry = {.step = model.step,
                        .spec = model.spec,
                        .pieces = PiecesOf(model.spec, shard),
                        .has_stepped = model.job.has_stepped,
                        .accepted = model.job.accepted,
                        .stale = model.job.stale,
                        .lease_holders = model.job.lease_holders,
                        .claimed = model.job.claims.claimed(),
                        .work = model.job.claims.work(),
                        .data = model.job.data,
                        .extras = model.job.extras,
                        .starting_hyperparameters = model.job.starting_hyperparameters,
                        .set_at = model.job.set_at,
                        .origin = model.job.origin,
                        .norms = model.job.norms};
    NamedTensors tensors;
    for (const auto& [name, range] : entry.pieces) {
      const Tensor& whole = entry.spec.variables.at(name);
      auto value = model.variables.extract(name);
      // Better no checkpoint than one that takes the place of others and cannot be restored.
      if (!value || value.mapped().is_outline() || value.mapped().dtype() != whole.dtype() ||
          value.mapped().shape() != ShapeOf(range, whole.shape())) {
        return InvalidArgument("this shard's piece of variable %s is missing or misshapen",
                               Quote(name));
      }
      tensors[KeyOf(kValueRole, name)] = std::move(value.mapped());
      for (auto& [role, state] : std::exchange(model.optimizer_state[name], {})) {
        tensors[KeyOf(role, name)] = std::move(state);
      }
      if (tensors.size() >= kMostTensorsInFile || name == entry.pieces.rbegin()->first) {
        GP_ASSIGN_OR_RETURN(entry.files.emplace_back(), Write(std::exchange(tensors, {})));
      }
    }
    return entry;
  }

  absl::Status WriteTables(SavedModel& model, ModelEntry& entry, const TablesOnDisk& earlier,
                           TablesOnDisk& written) {
    for (const auto& [name, table] : entry.spec.tables) {
      const RowBatches whole = std::exchange(model.tables[name], nullptr);
      if (!whole) return InvalidArgument("the rows of table %s are missing", Quote(name));
      const TableIncrement increment = std::exchange(model.increments[name], {});
      const auto base = increment.base != 0 ? earlier.find(increment.base) : earlier.end();
      GP_ASSIGN_OR_RETURN(TableFiles files,
                          WriteTable(part_, files_, whole, increment,
                                     base != earlier.end() ? &base->second : nullptr));
      entry.tables[name] = files.layers;
      written[increment.snapshot] = std::move(files);
    }
    return absl::OkStatus();
  }

  absl::StatusOr<AccumulatorEntry> WriteAccumulator(SavedAccumulator saved) {
    AccumulatorEntry entry = {saved.sparse, saved.spec,     saved.step,
                              saved.count,  saved.accepted, saved.stale};
    if (saved.count == 0) return entry;
    NamedTensors tensors;
    tensors[kSumKey] = std::move(saved.sum);
    if (saved.sparse) {
      tensors[kIndicesKey] = std::move(saved.indices);
      tensors[kRowCountsKey] = std::move(saved.row_counts);
    }
    GP_ASSIGN_OR_RETURN(entry.sum, Write(std::move(tensors)));
    return entry;
  }

 private:
  absl::StatusOr<FileEntry> Write(NamedTensors tensors) {
    return WriteTensorFile(part_, files_++, std::move(tensors));
  }

  const std::string& part_;
  uint64_t files_ = 0;
};

}  // namespace

absl::StatusOr<Receipt> WriteContents(const std::string& part, Shard shard, Contents contents,
                                      TablesOnDisk& on_disk) {
  TablesOnDisk written;
  Writer writer(part);
  Part document;
  Receipt receipt = {.shard = shard.index, .shards = shard.count};
  // The tables come last. Until the rest is written, the first step doubles its memory.
  for (auto& [name, model] : contents.models) {
    receipt.models[name] = model.step;
    receipt.origins[name] = model.job.origin;
    if (model.job.norms.is_diverging()) receipt.diverging.push_back(name);
    GP_ASSIGN_OR_RETURN(document.models[name], writer.WriteModel(model, shard));
  }
  for (auto& [name, saved] : contents.accumulators) {
    receipt.accumulators[name] = saved.step;
    GP_ASSIGN_OR_RETURN(document.accumulators[name], writer.WriteAccumulator(std::move(saved)));
  }
  for (auto& [name, model] : contents.models) {
    GP_RETURN_IF_ERROR(writer.WriteTables(model, document.models[name], on_disk, written));
  }
  GP_ASSIGN_OR_RETURN(const std::string text, ToText(document));
  // What could not be read back must not be acknowledged.
  if (const auto parsed = ParsePart(text, PartDocumentPath(part)); !parsed.ok()) {
    return absl::InternalError(parsed.status().message());
  }
  GP_RETURN_IF_ERROR(WriteText(PartDocumentPath(part), text));
  GP_RETURN_IF_ERROR(SyncFolder(part));
  receipt.part = {text.size(), Checksum::Of(text)};
  on_disk = std::move(written);
  return receipt;
}

}  // namespace gradpool::checkpoint
