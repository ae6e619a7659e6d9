#include "checkpoint/export.h"

#include <algorithm>
#include <bit>
#include <map>
#include <span>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/random.h"
#include "base/status.h"
#include "base/text/text.h"
#include "checkpoint/file.h"
#include "checkpoint/layout.h"
#include "checkpoint/reader.h"
#include "checkpoint/survey.h"
#include "model/layout.h"
#include "spec/forms.h"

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

using FormsByKey = std::map<std::string, Form>;

// The keys under which each variable is written. An extra takes the place of a key of its name.
std::map<std::string, FormsByKey> KeysOf(const ModelEntry& model) {
  std::map<std::string, FormsByKey> keys;
  for (const auto& [key, wanted] : model.spec.exports) {
    keys[wanted.variable][key] =
        wanted.form.value_or(FormOf(model.spec.variables.at(wanted.variable)));
  }
  for (const auto& [name, outline] : model.spec.variables) {
    FormsByKey& forms = keys.try_emplace(name, FormsByKey{{name, FormOf(outline)}}).first->second;
    std::erase_if(forms, [&](const auto& entry) { return model.extras.contains(entry.first); });
  }
  return keys;
}

// A tensor that takes the room of a valid form, and has its alignment.
Tensor RoomFor(const Form& form) {
  constexpr DType kBySize[] = {DType::kBool, DType::kFloat16, DType::kInt32, DType::kInt64};
  return Tensor::Outline(kBySize[std::countr_zero(ElementBytes(form))], form.shape);
}

// The bytes of `form`, as ExportedKey describes them. `narrowed` holds them if `variable` cannot.
std::span<const std::byte> BytesOf(const Tensor& variable, const Form& form,
                                   std::vector<std::byte>& narrowed) {
  const Tensor room = RoomFor(form);
  if (room.size() != variable.size() || room.byte_size() == variable.byte_size()) {
    return {variable.data(), room.byte_size()};
  }
  for (int64_t i = 0; i < variable.size(); ++i) {
    const std::byte* element = variable.data() + i * SizeOf(variable.dtype());
    narrowed.insert(narrowed.end(), element, element + SizeOf(room.dtype()));
  }
  return narrowed;
}

std::string IdsKey(const std::string& table) { return absl::StrCat(table, ".", kIdsKey); }
std::string ValuesKey(const std::string& table) { return absl::StrCat(table, ".", kValuesKey); }

class Exporter {
 public:
  Exporter(const Reader& reader, const std::string& model, bool skip_tables)
      : reader_(reader), name_(model), model_(reader.EntryOf(model)), keys_(KeysOf(model_)) {
    if (!skip_tables) tables_ = model_.spec.tables;
  }

  absl::Status WriteTo(const File& file, Exported& result) {
    GP_ASSIGN_OR_RETURN(const FormsByKey forms, Forms());
    NamedTensors outlines;
    for (const auto& [key, form] : forms) outlines[key] = RoomFor(form);
    header_ = LayOut(outlines);
    for (const auto& [key, form] : forms) header_.tensors.at(key).form = form;
    // Hugging Face's loaders ask for the format.
    header_.metadata = {{"format", "pt"}, {"model", name_}, {"step", absl::StrCat(model_.step)}};
    GP_ASSIGN_OR_RETURN(const std::string preamble, Preamble(header_));
    GP_RETURN_IF_ERROR(file.Write(0, preamble));
    start_ = result.bytes = preamble.size();
    for (const auto& [key, outline] : outlines) result.bytes += outline.byte_size();
    result.tensors = outlines.size();
    result.step = model_.step;

    GP_RETURN_IF_ERROR(WriteVariables(file));
    for (const auto& [key, extra] : model_.extras) {
      if (extra.form) GP_RETURN_IF_ERROR(Append(file, key, std::as_bytes(std::span(extra.data))));
    }
    for (const auto& [name, table] : tables_) {
      GP_RETURN_IF_ERROR(WithContext(WriteTable(file, name, table), "table " + Quote(name)));
    }
    return file.Sync();
  }

 private:
  absl::StatusOr<FormsByKey> Forms() const {
    FormsByKey all;
    const auto add = [&](const std::string& key, const Form& form) {
      GP_RETURN_IF_ERROR(ByteSize(form).status());
      if (key != kMetadataKey && all.emplace(key, form).second) return absl::OkStatus();
      return InvalidArgument("model %s cannot be exported, for the name %s would have two meanings",
                             Quote(name_), Quote(key));
    };
    for (const auto& [variable, forms] : keys_) {
      for (const auto& [key, form] : forms) GP_RETURN_IF_ERROR(add(key, form));
    }
    for (const auto& [key, extra] : model_.extras) {
      if (extra.form) GP_RETURN_IF_ERROR(add(key, *extra.form));
    }
    for (const auto& [name, table] : tables_) {
      GP_ASSIGN_OR_RETURN(const int64_t rows, reader_.CountRows(name_, name));
      const std::string dtype = FormOf(Tensor::Outline(table.dtype, {})).dtype;
      GP_RETURN_IF_ERROR(add(IdsKey(name), {"I64", {rows}}));
      GP_RETURN_IF_ERROR(add(ValuesKey(name), {dtype, {rows, table.dim}}));
    }
    return all;
  }

  // Writes after what has been written of `key`.
  absl::Status Append(const File& file, const std::string& key, std::span<const std::byte> bytes) {
    uint64_t& next = header_.tensors.at(key).begin;
    return file.Write(start_ + std::exchange(next, next + bytes.size()), bytes);
  }
  absl::Status Append(const File& file, const std::string& key, const Tensor& tensor) {
    return Append(file, key, std::span(tensor.data(), tensor.byte_size()));
  }

  absl::Status WriteVariables(const File& file) {
    GP_ASSIGN_OR_RETURN(auto saved, reader_.VariablesOf(name_));
    for (const auto& [variable, outline] : model_.spec.variables) {
      GP_ASSIGN_OR_RETURN(const NamedTensors whole, ReadPiece(variable, outline, saved[variable],
                                                              std::nullopt, /*with_state=*/false));
      for (const auto& [key, form] : keys_.at(variable)) {
        std::vector<std::byte> narrowed;
        GP_RETURN_IF_ERROR(Append(file, key, BytesOf(whole.at(kValueRole), form, narrowed)));
      }
    }
    return absl::OkStatus();
  }

  absl::Status WriteTable(const File& file, const std::string& name, const Table& table) {
    const RowBatches batches = ReadTable(reader_.FilesOf(name_, name), Shard());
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
  const std::map<std::string, FormsByKey> keys_;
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

absl::StatusOr<std::optional<Weights>> ReadWeights(const ExportRequest& request,
                                                   const std::string& known) {
  GP_ASSIGN_OR_RETURN(const Surveyed checkpoint, ChooseCheckpoint(request));
  Weights weights = {checkpoint.path + absl::FormatTime(checkpoint.manifest->written)};
  if (weights.checkpoint == known) return std::nullopt;
  GP_ASSIGN_OR_RETURN(const std::string name, ChooseModel(checkpoint, request.model));
  Reader reader(checkpoint.path, *checkpoint.manifest);
  GP_RETURN_IF_ERROR(reader.LoadAll());
  const ModelEntry& entry = reader.EntryOf(name);
  SavedModel& model =
      weights.model = {.spec = entry.spec, .step = entry.step, .job = {.extras = entry.extras}};
  GP_ASSIGN_OR_RETURN(auto saved, reader.VariablesOf(name));
  for (const auto& [variable, outline] : entry.spec.variables) {
    GP_ASSIGN_OR_RETURN(const NamedTensors whole, ReadPiece(variable, outline, saved[variable],
                                                            std::nullopt, /*with_state=*/false));
    model.variables[variable] = whole.at(kValueRole);
  }
  for (const auto& [table, options] : entry.spec.tables)
    model.tables[table] = ReadTable(reader.FilesOf(name, table), Shard());
  return weights;
}

}  // namespace gradpool::checkpoint
