#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "base/status.h"
#include "checkpoint/checksum.h"
#include "checkpoint/export.h"
#include "checkpoint/layout.h"
#include "checkpoint/reader.h"
#include "checkpoint/survey.h"
#include "tests/fuzz/restored.h"
#include "tests/fuzz/targets.h"

namespace gradpool::fuzz {
namespace {

namespace fs = std::filesystem;
using checkpoint::Checksum;

constexpr int64_t kMostBytes = 1 << 16;
constexpr int64_t kMostShards = 4;

std::string TakeWord(std::string& line) {
  const size_t end = std::min(line.find(' '), line.size());
  std::string word = line.substr(0, end);
  line.erase(0, end + 1);
  return word;
}

int64_t Integer(absl::string_view word) {
  int64_t number = 0;
  return absl::SimpleAtoi(word, &number) ? number : 0;
}

std::vector<std::string> TakeList(std::string& line) {
  return absl::StrSplit(TakeWord(line), ',', absl::SkipEmpty());
}

// Its values repeat if there are too few. One that would be too large is empty.
Tensor TakeTensor(std::string& line) {
  const auto dtype = static_cast<DType>(std::clamp<int64_t>(Integer(TakeWord(line)), 1, 7));
  Shape shape;
  for (const std::string& word : TakeList(line)) shape.push_back(Integer(word));
  if (ByteSize(dtype, shape).value_or(SIZE_MAX) > kMostBytes) return {};
  std::vector<std::string> words = TakeList(line);
  if (words.empty()) return Tensor::Zeros(dtype, shape);

  Tensor tensor = Tensor::Uninitialized(IsFloat(dtype) ? DType::kFloat64 : DType::kInt64, shape);
  Tensor bools = Tensor::Uninitialized(DType::kBool, shape);
  for (int64_t i = 0; i < tensor.size(); ++i) {
    const std::string& word = words[i % words.size()];
    bools.mutable_data()[i] = static_cast<std::byte>(Integer(word));
    if (!IsFloat(dtype)) {
      tensor.mutable_values<int64_t>()[i] = Integer(word);
    } else if (!absl::SimpleAtod(word, &tensor.mutable_values<double>()[i])) {
      tensor.mutable_values<double>()[i] = 0;
    }
  }
  return dtype == DType::kBool ? bools : tensor.Cast(dtype);
}

// Carries out an input's lines, in a folder of its own.
class Script {
 public:
  explicit Script(int shards) : shards_(shards) { fs::create_directories(PartPath()); }
  Script(const Script&) = delete;
  Script& operator=(const Script&) = delete;
  ~Script() { fs::remove_all(folder_); }

  absl::Status Run(std::string line) {
    const std::string verb = TakeWord(line);
    if (verb == "tensor") {
      const std::string key = TakeWord(line);
      if (key != checkpoint::kMetadataKey) tensors_[key] = TakeTensor(line);
      return absl::OkStatus();
    }
    if (verb == "file") return WriteTensors();
    if (verb == "header") return WriteHeader(std::move(line));
    if (verb == "part") return WritePart(line);
    if (verb == "manifest") return WriteManifest(line);
    if (verb == "receipt") return checkpoint::ParseReceipt(line).status();
    if (verb == "verify") return Verify();
    if (verb == "export") return checkpoint::Export({folder_, folder_ + "/out"}).status();
    if (verb == "restore") return Restore(std::move(line));
    return absl::OkStatus();
  }

 private:
  // From "@N" to the JSON that it stands for.
  using Seals = std::vector<std::pair<std::string, std::string>>;

  // The writers sync each file, which only a folder in memory makes quick.
  static std::string Folder() {
    const fs::path base = access("/dev/shm", W_OK) == 0 ? "/dev/shm" : fs::temp_directory_path();
    return base / absl::StrCat("gradpool-fuzz-", getpid());
  }

  static void Seal(Seals& seals, uint64_t bytes, const std::string& checksum) {
    seals.emplace_back(absl::StrCat("@", seals.size()),
                       absl::StrFormat(R"({"number":%d,"bytes":%d,"checksum":"%s"})", seals.size(),
                                       bytes, checksum));
  }

  std::string PartPath() const {
    return checkpoint::PartPath(folder_, {static_cast<int>(parts_.size()), shards_});
  }

  absl::Status WriteTensors() {
    GP_ASSIGN_OR_RETURN(
        const checkpoint::FileEntry entry,
        checkpoint::WriteTensorFile(PartPath(), files_.size(), std::exchange(tensors_, {})));
    Seal(files_, entry.bytes, entry.checksum);
    return absl::OkStatus();
  }

  absl::Status WriteHeader(std::string line) {
    const std::string zeros(std::clamp<int64_t>(Integer(TakeWord(line)), 0, kMostBytes), '\0');
    const uint64_t length = line.size();
    line.insert(0, reinterpret_cast<const char*>(&length), sizeof length);
    const std::string path = checkpoint::TensorFilePath(PartPath(), files_.size());
    Seal(files_, line.size() + zeros.size(), Checksum::Of(line));
    return checkpoint::WriteText(path, line + zeros);
  }

  absl::Status WritePart(const std::string& json) {
    const std::string text = absl::StrReplaceAll(json, std::exchange(files_, {}));
    GP_RETURN_IF_ERROR(checkpoint::WriteText(checkpoint::PartDocumentPath(PartPath()), text));
    Seal(parts_, text.size(), Checksum::Of(text));
    return checkpoint::MakeFolders(PartPath());
  }

  absl::Status WriteManifest(const std::string& json) {
    const std::string rest = absl::StrReplaceAll(json, parts_).erase(0, 1);
    manifest_ = absl::StrCat("{\n  \"checksum\": \"", Checksum::Of(rest), "\",\n", rest);
    return checkpoint::WriteText(checkpoint::ManifestPath(folder_), manifest_);
  }

  absl::Status Verify() const {
    GP_ASSIGN_OR_RETURN(std::vector<checkpoint::Surveyed> all, checkpoint::Survey(folder_));
    for (checkpoint::Surveyed& one : all) {
      checkpoint::Verify(one, all);
      if (!one.problems.empty()) return one.problems.front();
    }
    return absl::OkStatus();
  }

  absl::Status Restore(std::string line) const {
    const int64_t index = Integer(TakeWord(line));
    const int64_t count = std::clamp<int64_t>(Integer(line), 1, kMostShards);
    const Shard shard = {static_cast<int>(std::clamp<int64_t>(index, 0, count - 1)),
                         static_cast<int>(count)};
    GP_ASSIGN_OR_RETURN(checkpoint::Manifest manifest,
                        checkpoint::ParseManifest(manifest_, "manifest.json"));
    GP_ASSIGN_OR_RETURN(checkpoint::Contents contents,
                        checkpoint::Reader(folder_, std::move(manifest)).ReadShare(shard));
    return RestoreAndTrain(std::move(contents), shard);
  }

  const std::string folder_ = Folder();
  const int shards_;
  NamedTensors tensors_;
  Seals files_;
  Seals parts_;
  std::string manifest_;
};

}  // namespace

bool ReadCheckpoint(std::string_view input) {
  const std::vector<std::string> lines = absl::StrSplit(std::string(input), '\n');
  Script script(static_cast<int>(std::ranges::count_if(
      lines, [](const std::string& line) { return line.starts_with("part "); })));
  return std::ranges::all_of(lines, [&](const std::string& line) { return script.Run(line).ok(); });
}

}  // namespace gradpool::fuzz
