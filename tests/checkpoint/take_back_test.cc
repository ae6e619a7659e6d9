// `gradpool restore`, and what a worker hears of a model that is gone.
#include "tests/checkpoint/daemons.h"
#include "tests/checkpoint/small_disk.h"

namespace gradpool::test {
namespace {

using testing::IsEmpty;
using testing::Not;

using DurableTakingBack = OnShards;
INSTANTIATE_TEST_SUITE_P(, DurableTakingBack, testing::Values(1, 3),
                         testing::PrintToStringParamName());

ModelSpec AdamWithATable() {
  ModelSpec spec = VectorModel(300, {.quorum = 1});
  spec.optimizer = Adam{};
  spec.tables = TableModel(1).tables;
  return spec;
}

void Train(const Model& model, int steps, float size = 1) {
  const NamedGradients gradients = {{"w", Filled(300, size)}, {"t", Rows({1, 2, 3}, {1, 1, 1})}};
  for (int64_t step = Must(model.Pull()).step; steps > 0; --steps)
    ASSERT_TRUE(Must(model.Step(gradients, step++)).accepted);
}

TEST_P(DurableTakingBack, ADeletedModelComesBackWholeHoweverMuchHasBeenCreatedSince) {
  Daemons daemons = Launch();
  const Client client = daemons.Connect();
  const Model model = Must(client.OpenModel("m", AdamWithATable()));
  Train(model, 5);
  const ModelState state = Must(model.StateDict());
  Must(model.Checkpoint());
  Must(client.Delete("m"));
  EXPECT_TRUE(Fails(model.Pull(), kNotFound, {"The 5 steps", "gradpool restore"}));
  for (const char* name : {"a", "b", "c", "d", "e"}) {
    Must(client.OpenAccumulator(name));
    Must(client.Checkpoint());
  }
  EXPECT_THAT(RunGradpool({"restore", daemons.address()}).text, testing::ContainsRegex(" m +5\n"));

  const Outcome restored = RunGradpool({"restore", "m", daemons.address()});

  EXPECT_THAT(restored.text, HasSubstr("\"m\" is back at step 5"));
  EXPECT_TRUE(SameState(Must(model.StateDict()), state));
  daemons.CrashAndRestart();
  EXPECT_TRUE(SameState(Must(model.StateDict()), state));
  Train(model, 1);
}

TEST_P(DurableTakingBack, WorkersCarryOnNothingElseIsDisturbedAndItCanBeUndone) {
  const Daemons daemons = Launch();
  const Client client = daemons.Connect("a");
  const Model model = Must(client.OpenModel("m", ScalarModel({.quorum = 1})));
  const Model other = Must(client.OpenModel("other", ScalarModel({.quorum = 2})));
  Push(model, 1, 0);
  Must(client.Checkpoint("early"));
  Push(model, 1, 1);
  Push(other, 4, 0);
  auto waiting = model.PullAsync({.min_step = 3});
  AwaitWaiters(model, 1);

  EXPECT_EQ(Must(client.Restore("m", {.tag = "early"})).steps.at("m"), 1);

  const StepResult stale = Must(model.Step(ScalarGradient(9), 2));
  EXPECT_FALSE(stale.accepted);
  EXPECT_EQ(W(stale), -1);
  const std::vector<CheckpointInfo> kept = Must(client.ListCheckpoints());
  for (const int step : {1, 2}) Push(model, 10, step);
  EXPECT_EQ(W(Must(waiting.get())), -21);
  EXPECT_EQ(W(Must(Must(daemons.Connect("b").JoinModel("other")).Step(ScalarGradient(2), 0))), -3);

  const auto replaced = std::ranges::find_if(kept, [](auto one) { return one.steps["m"] == 2; });
  ASSERT_NE(replaced, kept.end());
  Must(client.Restore("m", {.checkpoint = replaced->number}));
  EXPECT_EQ(W(model), -2);
}

TEST_P(DurableTakingBack, AJobThatDivergesIsToldSoAndGoesBackToBeforeThatAlsoAfterARestart) {
  Daemons daemons = Launch();
  const Model model = Open(daemons, "a", AdamWithATable());
  Train(model, 20);
  Must(model.Checkpoint());
  EXPECT_FALSE(Must(model.Info()).diverging);
  for (int i = 0; i < 6; ++i) {
    Train(model, 3, 1e6);
    Must(model.Checkpoint());
    if (i == 1) daemons.CrashAndRestart();
  }
  EXPECT_THAT(Must(model.Info()).warnings, testing::Contains(HasSubstr("diverge")));
  EXPECT_THAT(daemons.log(), HasSubstr("model \"m\": it seems to diverge"));
  EXPECT_THAT(RunGradpool({"restore", daemons.address()}).text, HasSubstr("38  diverging"));

  EXPECT_EQ(Must(daemons.Connect().Restore("m")).steps.at("m"), 20);

  EXPECT_THAT(Must(model.Info()).warnings, IsEmpty());
}

TEST_P(DurableTakingBack, OneBadWorkerOfTwoMakesAJobDiverge) {
  const Daemons daemons = Launch();
  const Model good = Open(daemons, "good", ScalarModel({.quorum = 2}));
  const Model bad = Open(daemons, "bad", ScalarModel({.quorum = 2}));
  for (int step = 0; step < 30; ++step) {
    Push(good, 1, step);
    Push(bad, step < 20 ? 2 : 1e8, step);
    if (step % 5 == 4) Must(good.Checkpoint());
  }
  EXPECT_THAT(RunGradpool({"restore", "m", daemons.address()}).text,
              testing::ContainsRegex("is back at step 20,.*\nTo return to step 30, restore it"));
}

TEST_P(DurableTakingBack, ItsFirstStepWaitsForTheWorkersOfNowAndNotForThoseOfThen) {
  const Daemons daemons = Launch();
  const ModelSpec spec = ScalarModel({.lease = absl::Hours(1)});
  {
    const Model departed = Open(daemons, "departed", spec);
    Must(departed.Step(ScalarGradient(1), 0));
    Must(departed.Checkpoint("then"));
  }
  const Model present = Open(daemons, "present", spec);
  Must(present.Step(ScalarGradient(1), 1));

  Must(daemons.Connect().Restore("m", {.tag = "then"}));

  const std::vector<WorkerInfo> workers = Must(present.Info()).workers;
  ASSERT_EQ(workers.size(), 1);
  EXPECT_EQ(workers[0].name, "present");
  EXPECT_EQ(Must(present.Step(ScalarGradient(1), Must(present.Pull()).step)).step, 2);
}

TEST_P(DurableTakingBack, WithNoDaemonItWorksOnTheFolderAndLeavesTheRestAsItWas) {
  Daemons daemons = Launch();
  const Client client = daemons.Connect();
  const Model model = Must(client.OpenModel("m", AdamWithATable()));
  const Model other = Must(client.OpenModel("other", AdamWithATable()));
  Train(model, 2);
  const ModelState early = Must(model.StateDict());
  Must(client.Checkpoint("early"));
  Train(model, 2);
  Train(other, 7);
  const ModelState late = Must(other.StateDict());
  const Words restore = {"restore", "m", "--tag", "early", "--data-dir", folder_.path()};
  EXPECT_THAT(RunGradpool(restore).text, HasSubstr("give its address"));
  daemons.Terminate();

  EXPECT_EQ(RunGradpool(restore).status, 0);

  daemons.Start();
  EXPECT_TRUE(SameState(Must(model.StateDict()), early));
  EXPECT_TRUE(SameState(Must(other.StateDict()), late));
}

TEST_P(DurableTakingBack, WhatCannotBeRestoredIsExplainedAndChangesNothing) {
  const Daemons daemons = Launch();
  const Client client = daemons.Connect();
  const Model model = Must(client.OpenModel("m", AdamWithATable()));
  const int64_t damaged = Must(client.Checkpoint("damaged")).number;
  Train(model, 2);
  FlipLastBit(PathOf(damaged) +
              absl::StrFormat("/shard-%d-of-%d/000000.safetensors", GetParam() - 1, GetParam()));

  EXPECT_TRUE(Fails(client.Restore("n"), kNotFound, {"\"n\"", "they have \"m\""}));
  EXPECT_TRUE(Fails(client.Restore("m", {.checkpoint = 99}), kNotFound, {"that have it are"}));
  EXPECT_TRUE(Fails(client.Restore("m", {.tag = "damaged"}), absl::StatusCode::kDataLoss,
                    {"000000.safetensors"}));

  Train(model, 1);
  EXPECT_EQ(StepOf(model), 3);
}

TEST_P(DurableTakingBack, AWorkerIsToldHowManyStepsAreLostWhenItsModelIsCreatedAnew) {
  const Daemons daemons = Launch();
  const Model model = Open(daemons, "a", AdamWithATable());
  Train(model, 4);
  Must(daemons.Connect().Delete("m"));
  const Model anew = Open(daemons, "b", AdamWithATable());

  for (const absl::Status& status :
       {model.Step({}, 4).status(), model.Push({}, 0).status(), model.Pull().status(),
        model.Lookup({{"t", Ids({1})}}).status(), model.Claim("x").status(),
        model.StateDict().status()}) {
    EXPECT_TRUE(Fails(status, kNotFound, {"created anew", "The 4 steps"}));
  }
  EXPECT_EQ(Must(anew.Info()).accepted, 0);
}

TEST_P(DurableTakingBack, ADeletedModelIsKeptThoughAnotherOfItsNameOvertakesIt) {
  const Daemons daemons = Launch({{"--keep-checkpoints", "1"}});
  const Client client = daemons.Connect();
  Train(Must(client.OpenModel("m", AdamWithATable())), 2);
  const int64_t last = Must(client.Checkpoint()).number;
  Must(client.Delete("m"));
  const Model successor = Must(client.OpenModel("m", AdamWithATable()));
  for (int i = 0; i < 4; ++i) {
    Train(successor, 3);
    Must(client.Checkpoint());
  }
  Must(client.Restore("m", {.checkpoint = last}));
  EXPECT_EQ(Must(Must(client.OpenModel("m", AdamWithATable())).Pull()).step, 2);
}

TEST_P(DurableTakingBack, AFullDiskTakesNeitherTheSourceNorTheNewestFew) {
  const SmallDisk disk(folder_.path());
  const Daemons daemons = Launch({{"--keep-checkpoints", "2"}});
  const Client client = daemons.Connect();
  Must(client.OpenModel("large", VectorModel(100'000)));
  std::vector<int64_t> endings;
  for (int steps = 1; steps <= 4; ++steps) {
    Train(Must(client.OpenModel("m", AdamWithATable())), steps);
    endings.push_back(Must(client.Checkpoint()).number);
    Must(client.Delete("m"));
    Must(client.Checkpoint());
  }
  Train(Must(client.OpenModel("m", AdamWithATable())), 1);
  Must(client.Checkpoint());

  for (int attempt = 0; attempt < 8; ++attempt) {
    disk.SetFull(daemons, false);
    disk.SetFull(daemons, true);
    EXPECT_TRUE(Fails(client.Restore("m", {.checkpoint = endings[0]}), kResourceExhausted));
    const std::vector<CheckpointInfo> kept = Must(client.ListCheckpoints());
    ASSERT_GE(kept.size(), 3);
    ASSERT_EQ(kept.back().number, endings[0]);
  }
}

TEST_P(DurableTakingBack, TheHistoryStaysWithinItsBoundOnDisk) {
  const Daemons daemons = Launch({{"--keep-checkpoints", "50"}, {"--max-disk", "1MiB"}});
  const Model model = Open(daemons, "a", VectorModel(kMiB / 14));
  for (int step = 0; step < 8; ++step) {
    Must(model.Step({}, step));
    Must(model.Checkpoint());
  }
  const std::vector<CheckpointInfo> kept = Must(daemons.Connect().ListCheckpoints());
  ASSERT_EQ(kept.size(), 3);
  EXPECT_THAT(daemons.log(), HasSubstr("only 3 can be kept, and not the 50"));
  EXPECT_EQ(kept.back().steps.at("m"), 6);
  EXPECT_THAT(kept.back().bytes, Not(testing::Lt(kMiB / 14 * 4)));
}

}  // namespace
}  // namespace gradpool::test
