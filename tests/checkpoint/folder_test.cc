// Checkpoints to and from a folder, with no server.
#include "checkpoint/folder.h"

#include <cmath>
#include <numeric>
#include <random>

#include "base/status.h"
#include "checkpoint/checksum.h"
#include "checkpoint/export.h"
#include "checkpoint/survey.h"
#include "model/tables/bulk.h"
#include "tests/checkpoint/files.h"
#include "tests/support/matchers.h"

namespace gradpool::test {
namespace {

using checkpoint::Contents;
using checkpoint::Folder;
using checkpoint::Listed;
using enum absl::StatusCode;
using ::testing::ElementsAre;
using ::testing::IsEmpty;

const std::string kAwkward = "../é \"\n\\/" + std::string(1, '\0');
constexpr char kFirst[] = "checkpoint-00000001";

Tensor Counting(const Shape& shape, double from = 0, DType dtype = DType::kFloat32) {
  std::vector<double> values(NumElements(shape));
  std::iota(values.begin(), values.end(), from);
  return Tensor::Of(shape, values).Cast(dtype);
}

// A model with every kind of thing in it, as a lone server would save it.
struct Sample {
  explicit Sample(bool rowwise = false) {
    spec = {.variables = {{"tall", Counting({100, 3})},
                          {"flat", Counting({2, 120}, 7, DType::kBFloat16)},
                          {"__metadata__", Floats({NAN, -0.0F})},
                          {kAwkward, Tensor::Scalar(true)},
                          {"none", Counting({0, 4})}},
            .tables = {{"t",
                        {.dim = 2,
                         .optimizer = Sgd{.lr = 0.1 + 0.2},
                         .init = Table::Init::kUniform,
                         .init_scale = 5e-324,
                         .seed = UINT64_MAX,
                         .admit_after = 2,
                         .evict_after = 9,
                         .max_rows = 99}}},
            .optimizer =
                Adagrad{.rowwise = rowwise, .schedule = {3, Schedule::Decay::kCosine, 10, 1.0 / 3}},
            .groups = {{"slow", {{"tall"}, {{"lr", 1e-7}}}}},
            .buffers = {{"__metadata__", BufferRule::kAverage}, {kAwkward, BufferRule::kAssign}},
            .reduction = Reduction::kSum,
            .deterministic = true,
            .settings = {.quorum = 3,
                         .deadline = absl::Hours(1) + absl::Nanoseconds(0.25),
                         .max_staleness = std::nullopt,
                         .max_idle = absl::InfiniteDuration(),
                         .max_norm = INFINITY}};
    for (const char* name : {"tall", "flat"}) {
      const Shape& shape = spec.variables[name].shape();
      state[name] = {{"step", Tensor::Scalar<int64_t>(4)},
                     {"sum", Counting(rowwise ? Shape{shape[0]} : shape, 1000)}};
    }
    state["flat"]["master"] = Counting({2, 120}, 7.25);
  }

  Contents ShareOf(Shard shard) const {
    Contents contents;
    SavedModel& model = contents.models[kAwkward] = {.spec = spec, .step = step};
    const Placement placement(spec, shard.count);
    for (const auto& [name, cut] : placement.cuts()) {
      for (const Placement::Piece& piece : cut.pieces) {
        if (piece.shard != shard.index) continue;
        model.variables[name] = cut.Take(spec.variables.at(name), piece).value();
        if (!state.contains(name)) continue;
        for (const auto& [role, value] : state.at(name)) {
          model.optimizer_state[name][role] = cut.Take(value, piece).value();
        }
      }
    }
    model.tables["t"] = [shard, from = 0]() mutable -> absl::StatusOr<std::optional<TableRows>> {
      from += 10;
      if (from > 20) return std::nullopt;
      return FilterRows({Counting({10}, from, DType::kInt64),
                         Counting({10, 2}, 2 * from),
                         {{"step", Tensor::Scalar<int64_t>(4)},
                          {"sightings", Ids({-from, 1, 0}).Reshape({1, 3})}}},
                        [&](int64_t id) { return ShardOfId(id, shard.count) == shard.index; });
    };
    if (shard.index != 0) return contents;
    model.job = {
        true,
        12,
        3,
        {"a", kAwkward},
        Must(Claims::From({{"eval", 2}, {kAwkward, 7}}, {{"epoch", {9, 3, {{0, ""}, {2, "a"}}}}}))};
    contents.accumulators["dense"] = {.step = -5, .count = 2, .sum = Floats({1, 2}), .accepted = 7};
    contents.accumulators["empty"] = {.spec = {.shape = Shape{}}, .stale = 1};
    contents.accumulators["sparse"] = {
        true,    {DType::kFloat16, {kUnknownDim}, Reduction::kSum}, 1, 2, Floats({3}), Ids({8}),
        Ids({2})};
    return contents;
  }

  ModelSpec spec;
  std::map<std::string, NamedTensors> state;
  int64_t step = 4;
};

// Every tensor by name, and every row and sighting by id.
absl::StatusOr<std::map<std::string, std::string>> BitsIn(const Contents& contents) {
  std::map<std::string, std::string> bits;
  for (const auto& [name, model] : contents.models) {
    for (const auto& [variable, value] : model.variables) bits[variable] = BitsOf(value);
    for (const auto& [variable, state] : model.optimizer_state) {
      for (const auto& [role, value] : state) bits[variable + role] = BitsOf(value);
    }
    for (const auto& [table, batches] : model.tables) {
      while (true) {
        GP_ASSIGN_OR_RETURN(std::optional<TableRows> rows, batches());
        if (!rows) break;
        for (int64_t i = 0; i < rows->ids.size(); ++i) {
          bits[BitsOf(rows->ids.Rows(i, i + 1))] += BitsOf(rows->values.Rows(i, i + 1));
        }
        if (rows->state["sightings"].size() > 0) bits[BitsOf(rows->state["sightings"])] += "seen";
      }
    }
  }
  for (const auto& [name, a] : contents.accumulators) {
    bits[name] = absl::StrFormat("%d %d %d %d %d %s %s %d", a.sparse, a.step, a.count, a.accepted,
                                 a.stale, DTypeName(a.spec.dtype), ToString(a.spec.shape),
                                 a.spec.reduction == Reduction::kSum) +
                 BitsOf(a.sum) + BitsOf(a.indices) + BitsOf(a.row_counts);
  }
  return bits;
}

class DurableFolder : public testing::Test {
 protected:
  // Each shard has the folder at its place in `paths`.
  Listed Save(const std::vector<std::string>& paths, const std::string& tag = "") const {
    const int shards = static_cast<int>(paths.size());
    std::vector<Folder> folders;
    std::vector<std::string> receipts;
    folders.reserve(shards);
    receipts.reserve(shards);
    for (int i = 0; i < shards; ++i) folders.push_back(Must(Folder::Open(paths[i], {i, shards})));
    const int64_t number = Must(folders[0].NextNumber());
    for (int i = 0; i < shards; ++i) {
      receipts.push_back(Must(folders[i].WritePart(number, sample_.ShareOf({i, shards}))));
    }
    Listed listed = Must(folders[0].Commit(number, receipts, tag));
    for (Folder& folder : folders) Must(folder.AdoptManifest(number, *listed.manifest));
    return listed;
  }
  Listed Save() const { return Save({scratch_.path()}); }

  Folder Open(Shard shard = {}) const { return Must(Folder::Open(scratch_.path(), shard)); }

  static absl::Status ReadNewest(Folder& folder) {
    const Listed newest = Must(folder.List()).at(0);
    GP_RETURN_IF_ERROR(newest.manifest.status());
    GP_ASSIGN_OR_RETURN(const Contents contents, folder.Read(newest.number, *newest.manifest));
    return BitsIn(contents).status();
  }

  Scratch scratch_;
  Sample sample_;
};

TEST_F(DurableFolder, EverythingComesBackExactly) {
  Save({scratch_.path()}, kAwkward);
  Folder folder = Open();
  const Listed listed = Must(folder.List()).at(0);
  EXPECT_EQ(listed.tag, kAwkward);
  EXPECT_EQ(listed.steps,
            (checkpoint::Steps{{kAwkward, 4}, {"dense", -5}, {"empty", 0}, {"sparse", 1}}));

  const Contents read = Must(folder.Read(listed.number, Must(listed.manifest)));
  const Contents written = sample_.ShareOf({});
  EXPECT_EQ(Must(BitsIn(read)), Must(BitsIn(written)));
  const SavedModel& model = read.models.at(kAwkward);
  const auto fields = [](const SavedModel& m) {
    return std::tie(m.step, m.spec.tables, m.spec.optimizer, m.spec.groups, m.spec.buffers,
                    m.spec.reduction, m.spec.deterministic, m.spec.settings, m.job.has_stepped,
                    m.job.accepted, m.job.stale, m.job.lease_holders, m.job.claims.claimed(),
                    m.job.claims.work());
  };
  EXPECT_TRUE(fields(model) == fields(written.models.at(kAwkward)));
}

TEST_F(DurableFolder, AnyNumberOfShardsRestoresOntoAnyOther) {
  for (const bool rowwise : {false, true}) {
    sample_ = Sample(rowwise);
    for (const int from : {1, 2, 5}) {
      const Listed listed = Save(std::vector(from, scratch_.path()));
      for (const int onto : {1, 2, 3, 8}) {
        for (int shard = 0; shard < onto; ++shard) {
          SCOPED_TRACE(absl::StrFormat("%d onto %d of %d, rowwise %d", from, shard, onto, rowwise));
          const Contents read = Must(Open({shard, onto}).Read(listed.number, *listed.manifest));
          EXPECT_EQ(Must(BitsIn(read)), Must(BitsIn(sample_.ShareOf({shard, onto}))));
          EXPECT_EQ(read.models.at(kAwkward).job.accepted, shard == 0 ? 12 : 0);
        }
      }
    }
  }
}

TEST_F(DurableFolder, ShardsWithFoldersOfTheirOwnMustPoolThemToChangeInNumber) {
  const std::string manifest = *Save({scratch_ / "a", scratch_ / "b"}).manifest;
  const auto read = [&](const std::string& name, Shard shard) {
    return Must(Folder::Open(scratch_ / name, shard)).Read(1, manifest);
  };
  Must(read("b", {1, 2}));
  EXPECT_TRUE(Fails(read("a", {1, 2}), kNotFound, {"shard-1-of-2", "--data-dir"}));
  EXPECT_TRUE(Fails(read("a", {}), kNotFound, {"shard-1-of-2", "Copy"}));

  std::vector<checkpoint::Surveyed> alone = Must(checkpoint::Survey(scratch_ / "b"));
  checkpoint::Verify(alone.at(0), alone);
  EXPECT_THAT(alone[0].problems, IsEmpty());
  EXPECT_THAT(alone[0].shards, ElementsAre(1));

  CopyInto(scratch_ / "b", scratch_ / "a");
  EXPECT_EQ(Must(BitsIn(Must(read("a", {})))), Must(BitsIn(sample_.ShareOf({}))));
}

TEST_F(DurableFolder, AMissingPartIsDamageWhereThatShardHasOthers) {
  for (int i = 0; i < 2; ++i) Save(std::vector(2, scratch_.path()));
  fs::remove_all(scratch_ / "checkpoint-00000002/shard-1-of-2");
  Folder folder = Open({1, 2});
  EXPECT_TRUE(Fails(ReadNewest(folder), kDataLoss, {"shard-1-of-2"}));
  std::vector<checkpoint::Surveyed> all = Must(checkpoint::Survey(scratch_.path()));
  checkpoint::Verify(all.at(0), all);
  EXPECT_EQ(all[0].problems.size(), 1);
}

TEST_F(DurableFolder, AnyChangeToAnyFileIsFound) {
  Save();
  Folder folder = Open();
  std::mt19937_64 random(1);
  for (const std::string& path : FilesUnder(scratch_ / kFirst)) {
    const std::string sound = ReadFile(path);
    std::vector<std::string> spoilt = {"", sound + " ", sound.substr(0, sound.size() - 1)};
    for (const size_t at : {size_t{0}, size_t{7}, sound.size() - 1})
      spoilt.emplace_back(sound)[at] ^= 64;
    while (spoilt.size() < 26) {
      const size_t at = random() % sound.size();
      // A changed version reads as a newer format, which the test of those covers.
      if (!sound.substr(0, at).ends_with("\"version\": ")) spoilt.emplace_back(sound)[at] ^= 1;
    }
    for (const std::string& bytes : spoilt) {
      WriteFile(path, bytes);
      ASSERT_TRUE(Fails(ReadNewest(folder), kDataLoss, {path}));
      std::vector<checkpoint::Surveyed> all = Must(checkpoint::Survey(scratch_.path()));
      checkpoint::Verify(all.at(0), all);
      ASSERT_TRUE(Fails(all[0].problems.at(0), kDataLoss, {path}));
    }
    if (!path.ends_with("manifest.json")) {
      fs::remove(path);
      EXPECT_TRUE(Fails(ReadNewest(folder), kDataLoss, {path, "missing"}));
    }
    WriteFile(path, sound);
  }
  Must(ReadNewest(folder));
}

// Checksums stop accidents. This is a writer that is wrong, and seals what it wrote.
TEST_F(DurableFolder, APartThatIsSealedButWrongIsRefusedOrHarmless) {
  const Listed listed = Save(std::vector(2, scratch_.path()));
  const std::string path = scratch_ / kFirst + "/shard-0-of-2/part.json";
  const std::string sound = ReadFile(path);
  checkpoint::Manifest manifest = Must(checkpoint::ParseManifest(*listed.manifest, ""));
  Folder same = Open({0, 2});
  Folder other = Open({1, 3});
  int refused = 0;
  for (size_t at = 0; (at = sound.find_first_of("0123456789", at)) != std::string::npos;) {
    const size_t end = sound.find_first_not_of("0123456789", at);
    for (const char* number : {"0", "-1", "7", "9223372036854775807", "1e99", "null"}) {
      if (sound[at - 1] != ' ') continue;
      const std::string text = sound.substr(0, at) + number + sound.substr(end);
      WriteFile(path, text);
      manifest.parts[0] = {text.size(), checkpoint::Checksum::Of(text)};
      for (Folder* folder : {&same, &other}) {
        const absl::StatusOr<Contents> read = folder->Read(1, Must(ToText(manifest)));
        const absl::Status status = read.ok() ? BitsIn(*read).status() : read.status();
        ASSERT_TRUE(status.ok() || absl::IsDataLoss(status)) << status;
        refused += status.ok() ? 0 : 1;
      }
    }
    at = end;
  }
  EXPECT_GT(refused, 500);
}

TEST_F(DurableFolder, ANewerFormatIsNeitherReadNorPruned) {
  Save();
  Edit(scratch_ / kFirst + "/manifest.json", "\"version\": 3", "\"version\": 4");
  Folder folder = Open();
  EXPECT_TRUE(Fails(ReadNewest(folder), kFailedPrecondition, {"version 4", "newer"}));
  Must(folder.Prune({}, 9));
  EXPECT_THAT(FoldersIn(scratch_.path()), ElementsAre(kFirst));
}

TEST_F(DurableFolder, OneIndexHasOneOwnerAtATime) {
  {
    const Folder first = Open({0, 2});
    const Folder second = Open({1, 2});
    EXPECT_TRUE(Fails(Folder::Open(scratch_.path(), {}), kAlreadyExists,
                      {"in use", scratch_.path(), std::to_string(getpid())}));
  }
  Open();
  EXPECT_TRUE(Fails(Folder::Open(scratch_ / "shard-0.lock", {}), kInternal, {"Not a directory"}));
}

TEST_F(DurableFolder, ACheckpointCountsOnlyOnceEveryShardHasWrittenTheSameStep) {
  Folder first = Open({0, 2});
  Folder second = Open({1, 2});
  const std::string own = Must(first.WritePart(1, sample_.ShareOf({0, 2})));
  EXPECT_TRUE(Fails(first.Commit(1, {own, own}, ""), kInvalidArgument, {"shard 1"}));
  Sample later;
  ++later.step;
  const std::string torn = Must(second.WritePart(1, later.ShareOf({1, 2})));
  EXPECT_TRUE(Fails(first.Commit(1, {own, torn}, ""), kInvalidArgument, {"steps"}));
  EXPECT_THAT(Must(first.List()), IsEmpty());
  EXPECT_EQ(Must(first.NextNumber()), 2);

  Must(first.Commit(1, {Must(second.WritePart(1, sample_.ShareOf({1, 2}))), own}, ""));
  second.Discard(1);
  EXPECT_TRUE(Fails(second.WritePart(1, later.ShareOf({1, 2})), kAlreadyExists));
  Must(ReadNewest(second));
}

TEST_F(DurableFolder, AFailedPartLeavesNothing) {
  Contents contents = sample_.ShareOf({});
  contents.models[kAwkward].tables["t"] = [] { return absl::AbortedError("deleted"); };
  EXPECT_TRUE(Fails(Open().WritePart(1, contents), kAborted));
  contents = sample_.ShareOf({1, 2});
  EXPECT_TRUE(Fails(Open().WritePart(1, contents), kInvalidArgument, {"missing or misshapen"}));
  EXPECT_THAT(FoldersIn(scratch_.path()), IsEmpty());
}

TEST_F(DurableFolder, PruningSparesWhatIsKeptDamagedOrNotACheckpoint) {
  for (int i = 0; i < 5; ++i) Save();
  Folder folder = Open();
  for (const int number : {6, 7}) Must(folder.WritePart(number, sample_.ShareOf({})));
  fs::create_directory(scratch_ / "checkpoint-1");
  for (int i = 0; i < 2; ++i) Must(folder.SetAside(2));
  FlipLastBit(scratch_ / "checkpoint-00000003/manifest.json");

  Must(folder.Prune({4}, 7));
  EXPECT_THAT(FoldersIn(scratch_.path()),
              ElementsAre("checkpoint-00000002.damaged", "checkpoint-00000003.damaged",
                          "checkpoint-00000004", "checkpoint-00000007", "checkpoint-1"));
  EXPECT_TRUE(Must(folder.HasRemains()));
  Must(folder.SetAside(7));
  EXPECT_EQ(Must(folder.NextNumber()), 8);
}

TEST_F(DurableFolder, AFollowerKeepsATaggedCheckpointThatShardZeroDoesNotName) {
  const std::vector<std::string> paths = {scratch_ / "0", scratch_ / "1"};
  for (const char* tag : {"best", "", ""}) Save(paths, tag);

  Must(Must(Folder::Open(paths[1], {1, 2})).Prune({3}, 4));

  EXPECT_THAT(FoldersIn(paths[1]), ElementsAre(kFirst, "checkpoint-00000003"));
}

TEST_F(DurableFolder, AnExportByTagDoesNotPassOverADamagedManifestThatMayHaveIt) {
  for (int i = 0; i < 2; ++i) Save({scratch_.path()}, "best");
  FlipLastBit(scratch_ / "checkpoint-00000002/manifest.json");

  EXPECT_TRUE(
      Fails(checkpoint::Export({.folder = scratch_.path(), .out = scratch_ / "out", .tag = "best"}),
            kDataLoss, {"checkpoint-00000002/manifest.json"}));
  EXPECT_FALSE(fs::exists(scratch_ / "out"));
}

TEST_F(DurableFolder, AnExportIsTheSameFromAnyNumberOfShardsAndAFailedOneReplacesNothing) {
  sample_.spec.variables.erase("__metadata__");
  sample_.spec.buffers.erase("__metadata__");
  Save({scratch_.path()}, "one");
  Save(std::vector(3, scratch_.path()));
  checkpoint::ExportRequest request = {
      .folder = scratch_.path(), .out = scratch_ / "out", .skip_tables = true};
  EXPECT_EQ(Must(Export(request)).checkpoint, scratch_ / "checkpoint-00000002");
  const std::string from_three = ReadFile(request.out);
  EXPECT_NE(from_three.find(BitsOf(sample_.spec.variables["tall"]).substr(15)), std::string::npos);
  request.tag = "one";
  EXPECT_EQ(Must(Export(request)).checkpoint, scratch_ / kFirst);
  EXPECT_EQ(ReadFile(request.out), from_three);

  FlipLastBit(scratch_ / kFirst + "/shard-0-of-1/000003.safetensors");
  request.skip_tables = false;
  const std::vector<std::string> before = FilesUnder(scratch_.path());
  EXPECT_TRUE(Fails(Export(request), kDataLoss, {"000003.safetensors"}));
  EXPECT_EQ(FilesUnder(scratch_.path()), before);
  EXPECT_EQ(ReadFile(request.out), from_three);
  request.model = "other";
  EXPECT_TRUE(Fails(Export(request), kNotFound, {"\"other\""}));
  request.out = scratch_.path();
  EXPECT_TRUE(Fails(Export(request), kInvalidArgument, {"folder"}));
}

}  // namespace
}  // namespace gradpool::test
