// A kill leaves the page cache as it is, so no other test would miss a sync. This one watches the
// system calls, by standing in for them in this program.
#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <mutex>

#include "tests/checkpoint/daemons.h"

namespace {

std::mutex mu;
std::vector<std::string>* calls = nullptr;

void Record(const std::string& call) {
  const std::scoped_lock lock(mu);
  if (calls != nullptr) calls->push_back(call);
}

void RecordInto(std::vector<std::string>* record) {
  const std::scoped_lock lock(mu);
  calls = record;
}

}  // namespace

extern "C" int fsync(int descriptor) {
  std::error_code ignored;
  Record("sync " +
         std::filesystem::read_symlink("/proc/self/fd/" + std::to_string(descriptor), ignored)
             .string());
  return static_cast<int>(syscall(SYS_fsync, descriptor));
}

extern "C" int rename(const char* from, const char* to) noexcept {
  Record(std::string("rename ") + to);
  return renameat(AT_FDCWD, from, AT_FDCWD, to);
}

namespace gradpool::test {
namespace {

TEST(DurableSyncs, EveryFileAndFolderComesBeforeTheManifestAndThatBeforeTheAnswer) {
  const Scratch scratch;
  const std::string folder = fs::canonical(scratch.path());
  std::vector<std::string> record;
  RecordInto(&record);
  const LocalServer server({.data_dir = folder}, 2);
  ModelSpec spec = VectorModel(100);
  spec.tables = TableModel(1).tables;
  Open(server, "a", spec);
  const int64_t number = Must(server.Connect().Checkpoint("kept")).number;
  RecordInto(nullptr);

  const std::string checkpoint = absl::StrFormat("%s/checkpoint-%08d", folder, number);
  const auto renamed = std::ranges::find(record, "rename " + checkpoint + "/manifest.json");
  std::vector<std::string> wanted = {"sync " + folder, "sync " + checkpoint};
  for (const auto& entry : fs::recursive_directory_iterator(checkpoint)) {
    const bool is_manifest = entry.path().filename() == "manifest.json";
    wanted.push_back("sync " + entry.path().string() + (is_manifest ? ".0.tmp" : ""));
  }
  EXPECT_GE(wanted.size(), 9);
  EXPECT_THAT(std::vector(record.begin(), renamed), testing::IsSupersetOf(wanted));
  EXPECT_THAT(std::vector(renamed, record.end()), testing::Contains("sync " + checkpoint));
}

}  // namespace
}  // namespace gradpool::test
