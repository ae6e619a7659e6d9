// How daemons look after their folder: when they write, what they keep, and what they refuse.
#include <thread>

#include "tests/checkpoint/daemons.h"
#include "tests/checkpoint/small_disk.h"

namespace gradpool::test {
namespace {

using testing::Contains;
using testing::Not;

using DurableFolderKeeping = OnShards;
INSTANTIATE_TEST_SUITE_P(, DurableFolderKeeping, testing::Values(1, 3),
                         testing::PrintToStringParamName());

ModelSpec VectorAndTable(int64_t size = 300) {
  ModelSpec spec = VectorModel(size, {.quorum = 1});
  spec.tables = TableModel(1).tables;
  return spec;
}

void StepOnce(const Model& model) {
  const NamedGradients gradients = {{"w", Filled(model.spec().variables.at("w").size(), 1)},
                                    {"t", Rows({1, 2, 3}, {1, 1, 1})}};
  ASSERT_TRUE(Must(model.Step(gradients, Must(model.Pull()).step)).accepted);
}

// Returns the number of the checkpoint.
int64_t StepAndSave(const Daemons& daemons, const std::string& tag = "") {
  StepOnce(Open(daemons, "a", VectorAndTable()));
  return Must(daemons.Connect().Checkpoint(tag)).number;
}

TEST_P(DurableFolderKeeping, TheTimerSavesWithNobodyAsking) {
  Daemons daemons = Launch({{"--checkpoint-every", "20ms"}});
  const Client client = daemons.Connect();
  const Model model = Must(client.OpenModel("m", ScalarModel()));
  for (int64_t step = 0; step < 2; ++step) {
    Push(model, 1, step);
    WaitUntil("the step is saved", [&] {
      return Must(client.Info()).last_checkpoint.value_or(CheckpointInfo()).steps["m"] == step + 1;
    });
  }
  daemons.CrashAndRestart();
  EXPECT_EQ(W(model), -2);
}

TEST_P(DurableFolderKeeping, TheNewestFewAreKeptAndThoseWithATag) {
  std::vector<std::string> folders(GetParam());
  for (int i = 0; i < GetParam(); ++i) folders[i] = folder_ / std::to_string(i);
  Daemons daemons(folders, {{"--keep-checkpoints", "2"}});
  const int64_t tagged = StepAndSave(daemons, "best");
  daemons.KillAll();
  // As if the last shard had died before it heard of the commit.
  if (GetParam() > 1)
    fs::remove(folders.back() / fs::path(PathOf(tagged)).filename() / "manifest.json");
  daemons.Start();
  int64_t last = 0;
  for (int i = 0; i < 4; ++i) last = StepAndSave(daemons);

  std::vector<std::string> wanted;
  for (const int64_t number : {tagged, last - 1, last}) {
    wanted.push_back(fs::path(PathOf(number)).filename());
  }
  for (const std::string& folder : folders) {
    WaitUntil("the rest are pruned", [&] { return FoldersIn(folder) == wanted; });
    const Outcome inspection = RunGradpool({"inspect", folder});
    EXPECT_EQ(inspection.status, 0) << inspection.text;
    EXPECT_THAT(inspection.text, HasSubstr("tag \"best\""));
    EXPECT_THAT(inspection.text, HasSubstr("model \"m\": step 5"));
  }
}

TEST_P(DurableFolderKeeping, ADamagedCheckpointIsReportedAndSetAsideAndTheOneBeforeIsUsed) {
  Daemons daemons = Launch();
  StepAndSave(daemons, "sound");
  const std::string part = absl::StrFormat("/shard-%d-of-%d/", GetParam() - 1, GetParam());
  const std::string kSpoilt[] = {"/manifest.json", part + "part.json", part + "000000.safetensors",
                                 part + "000001.safetensors"};
  std::vector<std::string> set_aside;
  for (const std::string& file : kSpoilt) {
    SCOPED_TRACE(file);
    const std::string checkpoint = PathOf(StepAndSave(daemons));
    daemons.KillAll();
    FlipLastBit(checkpoint + file);
    const Outcome inspection = RunGradpool({"inspect", folder_.path()});
    EXPECT_EQ(inspection.status, 1);
    EXPECT_THAT(inspection.text, HasSubstr(checkpoint + file));

    daemons.Start();
    const Model model = Open(daemons, "b", VectorAndTable());
    EXPECT_TRUE(IsAll(Must(model.Pull()).variables.at("w"), -1));
    EXPECT_THAT(RowsOf(model, {1, 2, 3}), ElementsAre(-1, -1, -1));
    EXPECT_THAT(daemons.log(), HasSubstr(checkpoint + file));
    set_aside.push_back(absl::StrCat(checkpoint, ".damaged", file));
  }
  for (int i = 0; i < 4; ++i) StepAndSave(daemons);
  for (const std::string& path : set_aside) EXPECT_TRUE(fs::exists(path)) << path;
  EXPECT_THAT(RunGradpool({"inspect", folder_.path()}).text, HasSubstr("set aside"));
}

TEST_P(DurableFolderKeeping, WithNoSoundCheckpointItRefusesToStartUntilTheFolderIsMended) {
  Daemons daemons = Launch();
  StepAndSave(daemons);
  daemons.KillAll();
  const Scratch backup;
  CopyInto(folder_.path(), backup.path());
  for (const std::string& path : FilesUnder(folder_.path())) {
    if (path.ends_with("000000.safetensors")) fs::remove(path);
  }
  for (int attempt = 0; attempt < 2; ++attempt) {
    daemons.Start();
    EXPECT_EQ(daemons.Wait(0), 1);
  }
  EXPECT_THAT(daemons.log(), HasSubstr("000000.safetensors\" is missing"));

  CopyInto(backup.path(), folder_.path());
  daemons.Start();
  EXPECT_EQ(StepOf(Open(daemons, "b", VectorAndTable())), 1);
}

TEST_P(DurableFolderKeeping, WithEveryManifestLostItRefusesToStartEmpty) {
  Daemons daemons = Launch();
  StepAndSave(daemons);
  daemons.KillAll();
  for (const std::string& path : FilesUnder(folder_.path())) {
    if (path.ends_with("manifest.json")) fs::remove(path);
  }
  daemons.Start();
  EXPECT_EQ(daemons.Wait(0), 1);
  EXPECT_THAT(daemons.log(), HasSubstr("lost its manifest"));
}

TEST_P(DurableFolderKeeping, StopReturnsOnlyOnceTheLastCheckpointCanBeCopied) {
  Daemons daemons = Launch();
  StepOnce(Open(daemons, "a", VectorAndTable(8 * kMiB)));
  ASSERT_EQ(RunGradpool({"stop", daemons.address()}).status, 0);
  daemons.KillAll();
  daemons.Start();
  EXPECT_EQ(StepOf(Must(daemons.Connect().JoinModel("m"))), 1);
}

TEST_P(DurableFolderKeeping, ATableThatFilledTheMemoryComesBackUnderTheSameLimit) {
  Daemons daemons = Launch({{"--max-memory", "12MiB"}});
  ModelSpec spec = VectorModel(kMiB / 4, {.quorum = 1});
  spec.tables = TableModel(100).tables;
  const Model model = Open(daemons, "a", spec);
  const Model later = Must(daemons.Connect().OpenModel("n", VectorModel(kMiB / 4)));
  absl::Status status;
  for (int64_t step = 0; status.ok(); ++step) {
    Tensor ids = Range(500);
    for (int64_t& id : ids.mutable_values<int64_t>()) id += step * 500;
    status =
        model.Step({{"t", IndexedSlices{ids, Tensor::Full(DType::kFloat32, {500, 100}, 1)}}}, step)
            .status();
  }
  ASSERT_TRUE(Fails(status, kResourceExhausted, {"--max-memory"}));
  const int64_t rows = Must(model.Info()).table_rows.at("t");
  Must(model.Checkpoint());

  daemons.CrashAndRestart();

  Must(later.Pull());
  EXPECT_EQ(Must(model.Info()).table_rows.at("t"), rows);
}

TEST_P(DurableFolderKeeping, ANewerFormatIsRefusedAndLeftAsItIs) {
  Daemons daemons = Launch();
  StepAndSave(daemons);
  const int64_t newest = StepAndSave(daemons);
  daemons.KillAll();
  Edit(PathOf(newest) + "/manifest.json", "\"version\": 3", "\"version\": 4");
  const std::vector<std::string> before = FilesUnder(folder_.path());

  daemons.Start();
  EXPECT_EQ(daemons.Wait(0), 1);
  EXPECT_THAT(daemons.log(), HasSubstr("format version 4"));
  EXPECT_EQ(FilesUnder(folder_.path()), before);
}

TEST_P(DurableFolderKeeping, AFullDiskFailsThatCheckpointLoudlyAndHarmsNothingElse) {
  const SmallDisk disk(folder_.path());
  Daemons daemons = Launch({{"--keep-checkpoints", "1"}});
  const Client client = daemons.Connect();
  const Model model = Must(client.OpenModel("m", VectorAndTable(100'000)));
  StepOnce(model);
  Must(model.Checkpoint());
  WaitUntil("there is one", [&] { return FoldersIn(folder_.path()).size() == 1; });

  disk.SetFull(daemons, true);
  StepOnce(model);
  EXPECT_TRUE(Fails(model.Checkpoint(), kResourceExhausted, {folder_.path(), disk.complaint()}));
  EXPECT_THAT(daemons.log(), HasSubstr(disk.complaint()));
  EXPECT_EQ(Must(client.Info()).failed_checkpoints, 1);
  EXPECT_THAT(Must(client.Info()).warnings, Contains(HasSubstr(disk.complaint())));
  StepOnce(model);
  WaitUntil("nothing is left of it", [&] { return FoldersIn(folder_.path()).size() == 1; });
  EXPECT_EQ(RunGradpool({"inspect", folder_.path()}).status, 0);

  disk.SetFull(daemons, false);
  EXPECT_EQ(Must(model.Checkpoint()), 3);
  WaitUntil("the old one is pruned", [&] { return FoldersIn(folder_.path()).size() == 1; });
  disk.SetFull(daemons, true);
  StepOnce(model);
  EXPECT_TRUE(Fails(model.Checkpoint(), kResourceExhausted));
  daemons.CrashAndRestart();
  EXPECT_TRUE(IsAll(Must(model.Pull()).variables.at("w"), -3));
}

TEST_P(DurableFolderKeeping, InspectTakesNoWritingOrPruningForDamage) {
  const Daemons daemons = Launch({{"--checkpoint-every", "1ms"}, {"--keep-checkpoints", "1"}});
  StepAndSave(daemons);
  const Model model = Open(daemons, "a", VectorAndTable());
  const std::jthread training([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) StepOnce(model);
  });
  for (int i = 0; i < 20; ++i) {
    const Outcome inspection = RunGradpool({"inspect", folder_.path()});
    ASSERT_EQ(inspection.status, 0) << inspection.text;
  }
}

TEST(DurableCommands, TwoDaemonsCannotShareAFolder) {
  const Scratch folder;
  const Daemons first(folder.path(), 1);
  Daemons second(folder.path(), 1);
  EXPECT_THAT(second.Wait(), ElementsAre(1));
  EXPECT_THAT(second.log(), HasSubstr("in use"));
  EXPECT_THAT(second.log(), HasSubstr(std::to_string(first[0].id())));
  EXPECT_THAT(first.log(), Not(HasSubstr("nothing is saved")));
  StepAndSave(first);
}

TEST(DurableCommands, WithNoFolderADaemonSaysThatNothingIsSaved) {
  const Served daemon;
  EXPECT_THAT(daemon.log(), HasSubstr("nothing is saved"));
  const Outcome asked = RunGradpool({"checkpoint", daemon.address});
  EXPECT_EQ(asked.status, 1);
  EXPECT_THAT(asked.text, HasSubstr("--data-dir"));
}

TEST(DurableCommands, ACheckpointIsAskedForAndExportedByItsTag) {
  const Scratch scratch;
  const Daemons daemons(scratch / "data", 1);
  StepAndSave(daemons);
  const Outcome asked = RunGradpool({"checkpoint", daemons.address(), "--tag", "best"});
  EXPECT_EQ(asked.status, 0);
  EXPECT_THAT(asked.text, HasSubstr("\"m\": step 1"));
  const std::string newest = std::to_string(StepAndSave(daemons));

  const auto run_export = [&](std::vector<std::string> flags) {
    flags.insert(flags.begin(), {"export", scratch / "data", scratch / "out"});
    return RunGradpool(flags).text;
  };
  EXPECT_THAT(run_export({}), HasSubstr("at step 2"));
  EXPECT_THAT(run_export({"--checkpoint", newest}), HasSubstr("at step 2"));
  EXPECT_THAT(run_export({"--tag", "best"}), HasSubstr("at step 1"));
  EXPECT_THAT(run_export({"--tag", "worst"}), HasSubstr("no checkpoint with the tag \"worst\""));
  Must(daemons.Connect().OpenModel("other", ScalarModel()));
  Must(daemons.Connect().Checkpoint());
  EXPECT_THAT(run_export({}), HasSubstr("choose one with --model"));
  EXPECT_THAT(run_export({"--model", "other"}), HasSubstr("at step 0"));
  EXPECT_EQ(RunGradpool({"inspect", scratch.path()}).status, 1);
}

}  // namespace
}  // namespace gradpool::test
