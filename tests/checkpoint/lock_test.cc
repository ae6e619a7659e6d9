// A data folder on a mount with no flock, or with one that other machines do not see.
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include <thread>

#include "checkpoint/folder.h"
#include "tests/checkpoint/daemons.h"

namespace gradpool::test {
namespace {

// In `body`, and in the processes that it starts, flock does nothing and gives `error`.
void WithFlockGiving(uint32_t error, const std::function<void()>& body) {
  std::thread([&] {
    sock_filter rules[] = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
                           BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_flock, 0, 1),
                           BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | error),
                           BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)};
    const sock_fprog program = {std::size(rules), rules};
    ASSERT_EQ(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
    ASSERT_EQ(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program), 0);
    body();
  }).join();
}

void ExpectRefused(const Scratch& folder, const Daemons& holder) {
  Daemons second(folder.path(), 1);
  EXPECT_THAT(second.Wait(), ElementsAre(1));
  EXPECT_THAT(second.log(), HasSubstr("locked by process " + std::to_string(holder[0].id())));
}

TEST(DurableWithoutFlock, ItSavesKeepsASecondDaemonOutAndComesBackAfterACrash) {
  WithFlockGiving(ENOLCK, [] {
    const Scratch folder;
    Daemons daemons(folder.path(), 1);
    const Model model = Open(daemons, "a", ScalarModel());
    Push(model, 1, 0);

    ExpectRefused(folder, daemons);
    daemons[0].Signal(SIGSTOP);
    ExpectRefused(folder, daemons);
    daemons[0].Signal(SIGCONT);

    Must(model.Checkpoint());
    daemons.CrashAndRestart();
    EXPECT_EQ(W(model), -1);
  });
}

// As the file is when a daemon on another machine holds it.
std::string HeldElsewhere(int beat) { return absl::StrFormat("77\n123 %d other-boot far", beat); }

TEST(DurableWithoutFlock, AHolderOnAnotherMachineIsRespectedThoughFlockSucceeds) {
  const Scratch folder;
  const std::string lock = folder.Write("shard-0.lock", HeldElsewhere(1));
  const std::jthread holder([&](const std::stop_token& stop) {
    for (int beat = 2; !stop.stop_requested(); ++beat) {
      std::fstream(lock) << HeldElsewhere(beat);
      absl::SleepFor(absl::Milliseconds(50));
    }
  });
  EXPECT_TRUE(Fails(checkpoint::Folder::Open(folder.path(), {}), absl::StatusCode::kAlreadyExists,
                    {"process 77 on \"far\""}));
}

TEST(DurableWithoutFlock, AHolderWithAnotherMountOnThisMachineIsRespectedToo) {
  const Scratch folder;
  const Daemons daemons(folder.path(), 1);
  // The same text in another file, whose flock is free.
  fs::copy(folder / "shard-0.lock", folder / "copy");
  fs::rename(folder / "copy", folder / "shard-0.lock");
  ExpectRefused(folder, daemons);
}

TEST(DurableWithoutFlock, ADaemonWhoseFolderWasTakenWhileItWasFrozenChangesNothingInIt) {
  const Scratch folder;
  const Daemons daemons(folder.path(), 1);
  const Model model = Open(daemons, "a", ScalarModel());
  Must(model.Checkpoint());

  WaitUntil("it notices", [&] {
    folder.Write("shard-0.lock", HeldElsewhere(1));
    return !model.Checkpoint().ok();
  });

  const std::vector<std::string> files = FilesUnder(folder.path());
  EXPECT_TRUE(Fails(model.Checkpoint(), absl::StatusCode::kAlreadyExists, {"taken the folder"}));
  EXPECT_EQ(FilesUnder(folder.path()), files);
  EXPECT_EQ(ReadFile(folder / "shard-0.lock"), HeldElsewhere(1));
}

}  // namespace
}  // namespace gradpool::test
