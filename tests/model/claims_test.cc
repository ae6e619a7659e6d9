#include "model/workers/claims.h"

#include "spec/validation.h"
#include "tests/support/matchers.h"

namespace gradpool::test {
namespace {

constexpr auto kFull = absl::StatusCode::kResourceExhausted;
constexpr int64_t kMostLongKeys = kMaxClaimBytes / (96 + kMaxNameBytes);

std::string LongKey(int64_t number) {
  std::string key = std::to_string(number);
  key.resize(kMaxNameBytes, '.');
  return key;
}

TEST(BoundedClaims, KeysStopAtTheLimitAlsoAfterARestore) {
  Claims claims;
  for (int64_t i = 0; i < kMostLongKeys; ++i) Must(claims.Claim(LongKey(i), 0));

  EXPECT_TRUE(Fails(claims.Claim(LongKey(-1), 0), kFull, {"128 MiB"}));
  EXPECT_FALSE(Must(claims.Claim(LongKey(0), 0)));
  EXPECT_TRUE(Fails(Must(Claims::From(claims.claimed(), {})).Claim(LongKey(-1), 0), kFull));
}

TEST(BoundedClaims, PartsCountUntilTheyAreFinishedOrForgotten) {
  Claims::Work work = {.parts = INT64_MAX, .given_out = kMostLongKeys - 2};
  for (int64_t part = 0; part < work.given_out; ++part) work.unfinished[part] = "a";
  Claims claims = Must(Claims::From({}, {{LongKey(0), work}}));
  const auto claim = [&](const std::string& absent, std::vector<int64_t> finished = {}) {
    return claims.ClaimPart("b", {LongKey(0), work.parts, std::move(finished)},
                            [&](const std::string& holder) { return holder != absent; });
  };

  EXPECT_EQ(Must(claim("nobody")).part, work.given_out);
  EXPECT_TRUE(Fails(claim("nobody"), kFull, {"128 MiB"}));
  EXPECT_TRUE(Fails(claims.Claim(LongKey(1), 0), kFull));
  EXPECT_EQ(Must(claim("nobody", {work.given_out})).part, work.given_out + 1);
  EXPECT_EQ(Must(claim("a")).part, 0);
  claims.RollBack(0);
  EXPECT_TRUE(Must(claims.Claim(LongKey(1), 0)));
}

}  // namespace
}  // namespace gradpool::test
