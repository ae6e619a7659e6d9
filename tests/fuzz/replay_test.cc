// Runs the corpus through the fuzz targets, with no fuzzer.
#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>
#include <iterator>
#include <string>

#include "tests/fuzz/targets.h"

namespace gradpool::fuzz {
namespace {

void Replay(const std::string& target, bool (*read)(std::string_view)) {
  for (const std::string verdict : {"accepted", "refused"}) {
    const auto folder = std::filesystem::path(GRADPOOL_FUZZ_CORPUS) / target / verdict;
    for (const auto& entry : std::filesystem::directory_iterator(folder)) {
      std::ifstream file(entry.path(), std::ios::binary);
      const std::string input(std::istreambuf_iterator<char>(file), {});
      EXPECT_EQ(read(input) ? "accepted" : "refused", verdict) << entry.path();
    }
  }
}

TEST(Corpus, OfChunksGetsItsVerdicts) { Replay("chunks", ReadChunks); }
TEST(Corpus, OfCheckpointsGetsItsVerdicts) { Replay("checkpoints", ReadCheckpoint); }
TEST(Corpus, OfGraphsGetsItsVerdicts) { Replay("graphs", ReadGraph); }

}  // namespace
}  // namespace gradpool::fuzz
