#include "checkpoint/export.h"

#include <algorithm>
#include <map>
#include <span>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/random.h"
#include "base/status.h"
#include "base/text.h"
#include "checkpoint/file.h"
#include "checkpoint/layout.h"
#include "checkpoint/reader.h"
#include "checkpoint/survey.h"
#include "model/layout.h"

namespace gradpool::checkpoint {
namespace {

constexpr auto kNotFound = absl::StatusCode::kNotFound;

// An older one is not taken in place of a damaged one: its weights would pass for the newest.
absl::StatusOr<Surveyed> ChooseCheckpoint(const ExportRequest& request) {
  GP_ASSIGN_OR_RETURN(const std::vector<Surveyed> all, Survey(request.folder));
  for (const Surveyed& one : all) {
    if (one.set_aside || (request.number && one.number != request.number)) continue;
    if (!request.tag.empty() && one.manifest && one.manifest->tag != request.tag) continue;
    if (!one.problems.empty()) return one.problems.front();
    if (one.manifest) return one;
  }
  return Failure(kNotFound, "%s has no checkpoint%s%s; gradpool inspect lists what it has",
                 QuotePath(request.folder),
                 request.number ? absl::StrCat(" number ", *request.number) : "",
                 request.tag.empty() ? "" : " with the tag " + Quote(request.tag));
}

absl::StatusOr<std::string> ChooseModel(const Surveyed& checkpoint, const std::string& name) {
  const Steps& models = checkpoint.manifest->models;
  if (models.contains(name)) return name;
  if (models.empty()) return Failure(kNotFound, "%s has no model", QuotePath(checkpoint.path));
  if (!name.empty()) {
    return Failure(kNotFound, "%s has no model %s; it has %s", QuotePath(checkpoint.path),
                   Quote(name), QuoteKeys(models));
  }
  if (models.size() == 1) return models.begin()->first;
  return InvalidArgument("%s has the models %s; choose one with --model",
                         QuotePath(checkpoint.path), QuoteKeys(models));
}

// The names in the file of each variable.
std::map<std::string, std::vector<std::string>> NamesOf(const ModelEntry& model) {
  std::map<std::string, std::vector<std::string>> names;
  for (const auto& [name, outline] : model.spec.variables) names[name] = {name};
  for (const std::string& key : model.claimed) {
    if (!key.starts_with(kAliasClaim)) continue;
    const std::string both = key.substr(sizeof kAliasClaim - 1);
    for (size_t at = both.find('='); at != std::string::npos; at = both.find('=', at + 1)) {
      const auto variable = names.find(both.substr(at + 1));
      if (variable == names.end() || names.contains(both.substr(0, at))) continue;
      variable->second.push_back(both.substr(0, at));
      break;
    }
  }
  return names;
}

std::string IdsKey(const std::string& table) { return absl::StrCat(table, ".", kIdsKey); }
std::string ValuesKey(const std::string& table) { return absl::StrCat(table, ".", kValuesKey); }

class Exporter {
 public:
  Exporter(const Reader& reader, const std::string& model, bool skip_tables)
      : reader_(reader), name_(model), model_(reader.EntryOf(model)), names_(NamesOf(model_)) {
    if (!skip_tables) tables_ = model_.spec.tables;
  }

  absl::Status WriteTo(const File& file, Exported& result) {
    GP_ASSIGN_OR_RETURN(const NamedTensors outlines, Outlines());
    header_ = LayOut(outlines);
    // Hugging Face's loaders ask for the format.
    header_.metadata = {{"format", "pt"}, {"model", name_}, {"step", absl::StrCat(model_.step)}};
    GP_ASSIGN_OR_RETURN(const std::string preamble, Preamble(header_));
    GP_RETURN_IF_ERROR(file.Write(0, preamble));
    start_ = result.bytes = preamble.size();
    for (const auto& [key, outline] : outlines) result.bytes += outline.byte_size();
    result.tensors = outlines.size();
    result.step = model_.step;

    GP_RETURN_IF_ERROR(WriteVariables(file));
    for (const auto& [name, table] : tables_) {
      GP_RETURN_IF_ERROR(WithContext(WriteTable(file, name, table), "table " + Quote(name)));
    }
    return file.Sync();
  }

 private:
  absl::StatusOr<NamedTensors> Outlines() const {
    NamedTensors outlines;
    const auto add = [&](const std::string& key, DType dtype, const Shape& shape) {
      GP_RETURN_IF_ERROR(ByteSize(dtype, shape).status());
      if (key != kMetadataKey && outlines.emplace(key, Tensor::Outline(dtype, shape)).second) {
        return absl::OkStatus();
      }
      return InvalidArgument("model %s cannot be exported, for the name %s would have two meanings",
                             Quote(name_), Quote(key));
    };
    for (const auto& [variable, outline] : model_.spec.variables) {
      for (const std::string& key : names_.at(variable)) {
        GP_RETURN_IF_ERROR(add(key, outline.dtype(), outline.shape()));
      }
    }
    for (const auto& [name, table] : tables_) {
      GP_ASSIGN_OR_RETURN(const int64_t rows, reader_.CountRows(name_, name));
      GP_RETURN_IF_ERROR(add(IdsKey(name), DType::kInt64, {rows}));
      GP_RETURN_IF_ERROR(add(ValuesKey(name), table.dtype, {rows, table.dim}));
    }
    return outlines;
  }

  // Writes after what has been written of `key`.
  absl::Status Append(const File& file, const std::string& key, const Tensor& tensor) {
    uint64_t& next = header_.tensors.at(key).begin;
    const uint64_t at = start_ + std::exchange(next, next + tensor.byte_size());
    return file.Write(at, std::span(tensor.data(), tensor.byte_size()));
  }

  absl::Status WriteVariables(const File& file) {
    GP_ASSIGN_OR_RETURN(auto saved, reader_.VariablesOf(name_));
    for (const auto& [variable, outline] : model_.spec.variables) {
      GP_ASSIGN_OR_RETURN(const NamedTensors whole, ReadPiece(variable, outline, saved[variable],
                                                              std::nullopt, /*with_state=*/false));
      for (const std::string& key : names_.at(variable)) {
        GP_RETURN_IF_ERROR(Append(file, key, whole.at(kValueRole)));
      }
    }
    return absl::OkStatus();
  }

  absl::Status WriteTable(const File& file, const std::string& name, const Table& table) {
    const RowBatches batches = reader_.RowsOf(name_, name, Shard());
    while (true) {
      GP_ASSIGN_OR_RETURN(const std::optional<TableRows> rows, batches());
      if (!rows) return absl::OkStatus();
      GP_RETURN_IF_ERROR(
          CheckForm(rows->values, table.dtype, {rows->ids.size(), table.dim}, "its saved values"));
      GP_RETURN_IF_ERROR(Append(file, IdsKey(name), rows->ids));
      GP_RETURN_IF_ERROR(Append(file, ValuesKey(name), rows->values));
    }
  }

  const Reader& reader_;
  const std::string& name_;
  const ModelEntry& model_;
  const std::map<std::string, std::vector<std::string>> names_;
  std::map<std::string, Table> tables_;
  Header header_;
  uint64_t start_ = 0;  // Of the tensors' bytes.
};

absl::Status WriteFile(const ExportRequest& request, Reader& reader, Exported& result) {
  GP_RETURN_IF_ERROR(reader.LoadAll());
  const std::string draft = absl::StrFormat("%s.%x.tmp", request.out, RandomId());
  GP_ASSIGN_OR_RETURN(const File file, File::Create(draft));
  absl::Status status = WithinMemory(result.checkpoint, [&] {
    return Exporter(reader, result.model, request.skip_tables).WriteTo(file, result);
  });
  if (status.ok()) status = Rename(draft, request.out);
  if (!status.ok()) Remove(draft).IgnoreError();
  return status;
}

}  // namespace

absl::StatusOr<Exported> Export(const ExportRequest& request) {
  GP_RETURN_IF_ERROR(CheckReplaceable(request.out));
  SurviveFileSizeLimit();
  GP_ASSIGN_OR_RETURN(const Surveyed checkpoint, ChooseCheckpoint(request));
  Exported result = {.checkpoint = checkpoint.path};
  GP_ASSIGN_OR_RETURN(result.model, ChooseModel(checkpoint, request.model));
  Reader reader(checkpoint.path, *checkpoint.manifest);
  absl::Status status = WriteFile(request, reader, result);
  if (status.ok()) return result;
  if (Exists(ManifestPath(checkpoint.path)).value_or(true)) return status;
  return Failure(absl::StatusCode::kAborted,
                 "%s was pruned while it was read. Try again, or export one that has a tag",
                 QuotePath(checkpoint.path));
}

}  // namespace gradpool::checkpoint
