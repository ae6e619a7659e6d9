#include "checkpoint/documents.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "checkpoint/checksum.h"
#include "checkpoint/file.h"
#include "checkpoint/json_fields.h"
#include "checkpoint/migration.h"
#include "model/ledger/ledger.h"
#include "spec/forms.h"
#include "spec/placement.h"
#include "spec/validation.h"

namespace gradpool::checkpoint {
namespace {

using json::Json;
using json::Require;

// Leaves the counters room to count on.
constexpr int64_t kMaxCount = INT64_MAX / 2;
// The same for a model, which may have been loaded at step 2^62 and have gone on from there.
constexpr int64_t kMaxStep = INT64_MAX / 4 * 3;

// How a manifest begins. The checksum is of all that follows.
std::string FirstLines(const std::string& checksum) {
  return absl::StrCat("{\n  \"checksum\": \"", checksum, "\",\n");
}

template <typename Make>
absl::StatusOr<std::string> Written(Make make) {
  try {
    return make();
  } catch (const Json::type_error&) {
    return InvalidArgument("a name or tag in a checkpoint must be UTF-8");
  } catch (const json::Malformed& fault) {
    return InvalidArgument("%s", fault.what());
  }
}

template <typename T, typename Interpret>
absl::StatusOr<T> Parsed(std::string_view text, const std::string& path, Interpret interpret) {
  const Json document = Json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!document.is_object()) return Damaged(path, "it is not a JSON object");
  try {
    return interpret(document);
  } catch (const json::Malformed& fault) {
    return Damaged(path, fault.what());
  }
}

void RequireOk(const absl::Status& status, const std::string& name) {
  if (!status.ok()) throw json::Malformed(Quote(name) + ": " + std::string(status.message()));
}

void CheckModel(const std::string& name, const ModelEntry& model) {
  RequireOk(ValidateName(name, "a model's name"), name);
  RequireOk(Validate(model.spec), name);
  RequireOk(Ledger::Validate(model.data), name);
  RequireOk(ValidateExtras(model.extras), name);
  Require(model.step >= 0 && model.step <= kMaxStep, "a step that a model can reach");
  for (const int64_t count : {model.accepted, model.stale}) {
    Require(count >= 0 && count <= kMaxCount, "a number of pushes");
  }
  Require(std::ranges::equal(model.tables, model.spec.tables,
                             [](const auto& a, const auto& b) { return a.first == b.first; }),
          "files for each table");
  for (const auto& [variable, range] : model.pieces) {
    const auto outline = model.spec.variables.find(variable);
    Require(outline != model.spec.variables.end(), "pieces only of the model's variables");
    if (!range) continue;
    const absl::StatusOr<size_t> bytes = ByteSize(outline->second.dtype(), range->grid);
    Require(bytes.ok() && *bytes == outline->second.byte_size() && !range->grid.empty() &&
                0 <= range->begin && range->begin < range->end && range->end <= range->grid[0],
            "a range within its variable");
  }
}

}  // namespace

absl::StatusOr<std::string> ToText(const Manifest& manifest) {
  return Written([&] {
    Json document = json::Write(manifest);
    document["version"] = kFormatVersion;
    const std::string rest = document.dump(2).substr(sizeof "{\n" - 1) + "\n";
    return FirstLines(Checksum::Of(rest)) + rest;
  });
}

absl::StatusOr<std::string> ToText(const Receipt& receipt) {
  return Written([&] { return json::Write(receipt).dump(); });
}

absl::StatusOr<std::string> ToText(const Part& part) {
  return Written([&] {
    Json document = json::Write(part);
    document["version"] = kFormatVersion;
    return document.dump(1) + "\n";
  });
}

absl::StatusOr<std::string> ToText(const Header& header) {
  return Written([&] {
    Json document = {{kMetadataKey, json::Write(header.metadata)}};
    for (const auto& [key, entry] : header.tensors) {
      (document[key] = json::Write(entry.form.value_or(FormOf(entry.outline))))["data_offsets"] = {
          entry.begin, entry.begin + entry.outline.byte_size()};
    }
    return document.dump();
  });
}

absl::StatusOr<Manifest> ParseManifest(std::string_view text, const std::string& path) {
  return Parsed<Manifest>(text, path, [&](const Json& document) -> absl::StatusOr<Manifest> {
    // Before the checksum, which a newer format may compute otherwise.
    int64_t version = 0;
    json::ReadMember(document, "version", version);
    if (version > kFormatVersion) {
      return FailedPrecondition(
          "%s has format version %d, which is newer than this gradpool's %d; use a newer gradpool",
          QuotePath(path), version, kFormatVersion);
    }
    const size_t start = std::min(FirstLines("").size() + kChecksumDigits, text.size());
    if (text.substr(0, start) != FirstLines(Checksum::Of(text.substr(start)))) {
      return Damaged(path, "its checksum does not match");
    }
    Manifest manifest;
    json::Read(version == 1 ? ManifestFromFormat1(document) : document, manifest);
    Require(version >= 1, "a version of at least 1");
    Require(!manifest.parts.empty() && manifest.parts.size() <= kMaxShards,
            "a part for each shard");
    return manifest;
  });
}

absl::StatusOr<Receipt> ParseReceipt(std::string_view text) {
  return Parsed<Receipt>(text, "a shard's receipt", [](const Json& document) {
    Receipt receipt;
    json::Read(document, receipt);
    return receipt;
  });
}

absl::StatusOr<Part> ParsePart(std::string_view text, const std::string& path) {
  return Parsed<Part>(text, path, [](const Json& document) {
    Part part;
    Json current = document.contains("version") ? document : PartFromFormat1(document);
    if (current["version"] != kFormatVersion) current = PartFromFormat2(std::move(current));
    json::Read(current, part);
    for (const auto& [name, model] : part.models) CheckModel(name, model);
    for (const auto& [name, accumulator] : part.accumulators) {
      RequireOk(ValidateName(name, "an accumulator's name"), name);
      RequireOk(Validate(accumulator.spec), name);
      Require(accumulator.sum.has_value() == (accumulator.count > 0), "a sum of the gradients");
    }
    return part;
  });
}

absl::StatusOr<Header> ParseHeader(std::string_view text, const std::string& path) {
  return Parsed<Header>(text, path, [](const Json& document) {
    Header header;
    json::ReadMember(document, kMetadataKey, header.metadata);
    for (auto member = document.begin(); member != document.end(); ++member) {
      if (member.key() == kMetadataKey) continue;
      Header::Entry& entry = header.tensors[member.key()];
      json::ReadMember(document, member.key(), entry.outline);
      std::vector<uint64_t> offsets;
      json::ReadMember(*member, "data_offsets", offsets);
      Require(offsets.size() == 2 && offsets[0] <= offsets[1] &&
                  offsets[1] - offsets[0] == entry.outline.byte_size(),
              "offsets that fit the shape");
      entry.begin = offsets[0];
    }
    return header;
  });
}

}  // namespace gradpool::checkpoint
