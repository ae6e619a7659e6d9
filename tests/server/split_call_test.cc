// Calls to a cluster from a client that is not gradpool's own.
#include <future>

#include "gradpool/v1/service.pb.h"
#include "tests/server/raw_stream.h"
#include "tests/support/local_server.h"

namespace gradpool::test {
namespace {

template <typename Request>
absl::Status Send(const std::string& address, const std::string& method, Request request, int shard,
                  int shards) {
  request.set_name("m");
  request.mutable_call()->set_lane(7);
  request.mutable_call()->set_shard(shard);
  request.mutable_call()->set_shards(shards);
  RawStream stream(address, PathOf(method));
  stream.Send(request);
  stream.ReceiveBytes();
  return stream.Finish();
}

TEST(SplitCallTest, PartsThatAreNotOfOneCallAreRefusedAndChangeNothing) {
  const LocalServer server({}, 2);
  const Model model = Must(server.Connect().OpenModel("m", ScalarModel()));
  v1::PushRequest push;
  push.set_worker("a");

  auto other = std::async(std::launch::async,
                          [&] { return Send(server.address(1), "Pull", v1::PullRequest(), 1, 2); });

  EXPECT_TRUE(Fails(Send(server.address(0), "Push", push, 0, 2), absl::StatusCode::kInvalidArgument,
                    {"parts of this call differ"}));
  other.wait();
  EXPECT_EQ(Must(model.Pull()).step, 0);
}

TEST(SplitCallTest, ACallThatIsWholeOrForAnotherShardIsToldWhereItBelongs) {
  constexpr auto kOutOfTurn = absl::StatusCode::kFailedPrecondition;
  const LocalServer server({}, 2);
  Must(server.Connect().OpenModel("m", ScalarModel()));

  EXPECT_TRUE(Fails(Send(server.address(0), "Pull", v1::PullRequest(), 0, 0), kOutOfTurn,
                    {"shard 0 of 2", "gradpool's own client"}));
  EXPECT_TRUE(Fails(Send(server.address(1), "Claim", v1::ClaimRequest(), 0, 0),
                    absl::StatusCode::kOutOfRange, {"belongs on shard 0 at " + server.address(0)}));
  EXPECT_TRUE(Fails(Send(server.address(1), "Pull", v1::PullRequest(), 1, 3), kOutOfTurn,
                    {"shard 1 of 2", "shard 1 of 3", "connect again"}));
}

}  // namespace
}  // namespace gradpool::test
