// Checkpoints that build on the one before, with no server.
#include "checkpoint/layers.h"

#include "checkpoint/folder.h"
#include "tests/checkpoint/files.h"
#include "tests/model/driven_table.h"

namespace gradpool::test {
namespace {

// A table, and the folder in which it is saved.
class SavedTable {
 public:
  explicit SavedTable(const Table& options)
      : folder_(Must(checkpoint::Folder::Open(scratch_.path(), {}))), driven_(options) {
    driven_.jumps = false;
    Must(driven_.table.Import({Ids(Upto(kRows)), Noise({kRows, options.dim}, 0)}, 0));
  }

  static constexpr int64_t kRows = 600;
  Driven& driven() { return driven_; }
  std::string PathOf(int64_t number) const {
    return absl::StrFormat("%s/checkpoint-%08d", scratch_.path(), number);
  }

  // `meanwhile` runs after the snapshot has begun.
  checkpoint::Listed Save(const std::function<void()>& meanwhile = [] {}) {
    EmbeddingTable& table = driven_.table;
    const auto batches = [&](bool only_increment) {
      return [&, only_increment]() -> absl::StatusOr<std::optional<TableRows>> {
        return table.NextOfSnapshot(SnapshotFor::kCheckpoint, only_increment);
      };
    };
    checkpoint::Contents contents;
    SavedModel& model = contents.models["m"] = {
        .spec = {.tables = {{"t", driven_.options}}, .optimizer = Adam{}}, .step = driven_.step};
    model.tables["t"] = batches(false);
    (model.increments["t"] = table.BeginSnapshot()).batches = batches(true);
    meanwhile();
    const std::string receipt = Must(folder_.WritePart(++number_, std::move(contents)));
    table.EndSnapshot();
    return Must(folder_.Commit(number_, {receipt}, ""));
  }

  TableRows Restored(const checkpoint::Listed& listed) {
    SavedModel model = Must(folder_.Read(listed.number, *listed.manifest)).models["m"];
    Driven restored(driven_.options);
    while (const auto rows = Must(model.tables["t"]()))
      Must(restored.table.RestoreBatch(*rows, model.step));
    return restored.table.Save();
  }

 private:
  Scratch scratch_;
  checkpoint::Folder folder_;
  Driven driven_;
  int64_t number_ = 0;
};

size_t CountShared(const checkpoint::Listed& a, const checkpoint::Listed& b) {
  return std::ranges::count_if(a.files,
                               [&](const auto& file) { return b.files.contains(file.first); });
}

TEST(DurableLayers, EveryCheckpointIsTheTableAsItWasThoughEachEarlierOneIsGone) {
  const Table kTables[] = {{.dim = 64},
                           {.dim = 64, .admit_after = 2, .max_rows = SavedTable::kRows}};
  for (uint64_t seed = 0; seed < 4; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937_64 random(seed);
    SavedTable saved(kTables[seed % 2]);
    const auto stir = [&] {
      for (uint64_t i = random() % 4; i > 0; --i)
        saved.driven().Stir(random, 2 * SavedTable::kRows);
    };
    checkpoint::Listed last = saved.Save();
    int built_on = 0;
    for (int i = 0; i < 25; ++i) {
      stir();
      const TableRows wanted = saved.driven().table.Save();
      const checkpoint::Listed next = saved.Save(stir);
      built_on += CountShared(next, last) > 0 ? 1 : 0;
      fs::remove_all(saved.PathOf(last.number));
      ExpectSameBits(saved.Restored(last = next), wanted);
      EXPECT_LT(next.bytes, 2 * wanted.ids.size() * 3 * 64 * sizeof(float));
    }
    EXPECT_GT(built_on, 10);
    EXPECT_LT(built_on, 25);
  }
}

TEST(DurableLayers, ACheckpointDoesNotBuildOnFilesThatAreDamagedOrGone) {
  for (const bool is_gone : {false, true}) {
    SavedTable saved({.dim = 64});
    const checkpoint::Listed first = saved.Save();
    const std::string file = saved.PathOf(first.number) + "/shard-0-of-1/000000.safetensors";
    is_gone ? void(fs::remove(file)) : FlipLastBit(file);
    ExpectSameBits(saved.Restored(saved.Save()), saved.driven().table.Save());
  }
}

}  // namespace
}  // namespace gradpool::test
