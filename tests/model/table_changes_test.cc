// Following a table's changes, and finding its oldest rows.
#include <map>
#include <set>

#include "model/tables/age_index.h"
#include "tests/model/driven_table.h"

namespace gradpool::test {
namespace {

using Copy = std::map<int64_t, double>;  // Of a table of dim 1.

void Store(const RowPage& page, Copy& copy) {
  for (const int64_t id : page.removed) copy.erase(id);
  for (int64_t i = 0; i < page.rows.ids.size(); ++i)
    copy[page.rows.ids.values<int64_t>()[i]] = page.rows.values.values<float>()[i];
}

TEST(TableChanges, PassesOfPagesEndAtTheTableWhateverHappensBetweenThem) {
  for (uint64_t seed = 0; seed < 24; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937_64 random(seed);
    Driven driven({.dim = 1, .evict_after = 60, .max_rows = 200});
    for (int i = 0; i < 200; ++i) driven.Stir(random, 300);
    const RowQuery whole = {.part = seed % 2, .parts = 1 + 2 * (seed % 2)};
    RowQuery query = whole;
    Copy copy;
    for (int pass = 0; pass < 6; ++pass) {
      query.most_bytes = pass == 5 ? UINT64_MAX : 100;
      std::optional<uint64_t> began;
      for (query.rest = UINT64_MAX; query.rest != 0;) {
        for (uint64_t i = random() % 5; i > 0; --i) driven.Stir(random, 300);
        const RowPage page = driven.table.Export(query);
        ASSERT_FALSE(page.is_too_old);
        Store(page, copy);
        began = began.value_or(page.edition);
        query.numbering = page.numbering;
        query.rest = page.rest;
      }
      query.since = began;
    }
    Copy wanted;
    Store(driven.table.Export(whole), wanted);
    EXPECT_GT(wanted.size(), 10);
    EXPECT_EQ(copy, wanted);
  }
}

TEST(TableChanges, OnlyRowsThatWereWrittenAreSent) {
  Driven driven({.dim = 1, .max_rows = 10'000});
  driven.Look(Upto(10'000));
  const uint64_t since = driven.table.Export({}).edition;
  driven.Look({5, 6, 7});
  driven.Step({6, 9000}, Floats({1, 1}));
  driven.table.Delete(std::vector<int64_t>{8});

  const RowPage page = driven.table.Export({.since = since, .is_sorted = true});
  EXPECT_THAT(page.rows.ids.ToDoubles(), testing::ElementsAre(6, 9000));
  EXPECT_THAT(page.removed, testing::ElementsAre(8));
  EXPECT_EQ(driven.table.Export({.since = page.edition}).rows.ids.size(), 0);
  EXPECT_TRUE(driven.table.Export({.since = page.edition + 1}).is_too_old);

  driven.table.Delete(Upto(5000));
  EXPECT_TRUE(driven.table.Export({.since = page.edition}).is_too_old);
}

TEST(TableChanges, EachIdIsInOnePartHoweverManyThereAre) {
  Driven driven({.dim = 1});
  driven.Look(Upto(3000));
  for (const uint64_t parts : {2, 255, 256, 1000}) {
    std::multiset<int64_t> ids;
    for (uint64_t part = 0; part < parts; ++part) {
      const Tensor own = driven.table.Export({part, parts}).rows.ids;
      ids.insert(own.values<int64_t>().begin(), own.values<int64_t>().end());
    }
    EXPECT_TRUE(std::ranges::equal(ids, Upto(3000))) << parts;
  }
}

TEST(TableAges, RowsExpireByTheirLastUseAndThoseWithNoDateFromNowOn) {
  Driven driven({.dim = 1});
  const auto ids_at = [&](int64_t date) {
    driven.table.SetDate(date);
    driven.table.Tend();
    return driven.table.Save().ids.ToDoubles();
  };
  driven.Look({1, 2});
  driven.table.set_options({.dim = 1, .expire_after = absl::Seconds(10)});
  ids_at(1000);
  driven.table.SetDate(1005);
  driven.Look({2});
  Must(driven.table.Import({Ids({3}), Floats({0}).Reshape({1, 1}), {{"last_used_at", Ids({995})}}},
                           0));

  EXPECT_THAT(ids_at(1005), testing::ElementsAre(1, 2, 3));
  EXPECT_THAT(ids_at(1010), testing::ElementsAre(1, 2));
  EXPECT_THAT(ids_at(1011), testing::ElementsAre(2));
  EXPECT_THAT(ids_at(1016), testing::IsEmpty());
}

TEST(TableAges, TheOldestAreFoundWithoutVisitingTheRest) {
  constexpr size_t kRows = 100'000;
  std::vector<LastUse> uses(kRows);
  AgeIndex index;
  for (RowNumber row = 0; row < kRows; ++row)
    index.Note(row, uses[row] = {Scramble(row) >> 8, row});
  size_t visits = 0;
  const std::vector<int64_t> oldest = index.TakeOldest(10, std::nullopt, kRows, [&](RowNumber row) {
    ++visits;
    return uses[row];
  });

  std::sort(uses.begin(), uses.end());
  std::vector<int64_t> wanted(10);
  std::transform(uses.begin(), uses.begin() + 10, wanted.begin(), std::mem_fn(&LastUse::id));
  EXPECT_THAT(oldest, testing::UnorderedElementsAreArray(wanted));
  EXPECT_LE(visits, 160);
}

}  // namespace
}  // namespace gradpool::test
