// The wire as a client in another language sees it, well-behaved or not.
#include <google/protobuf/descriptor.h>
#include <google/protobuf/text_format.h>

#include <cstring>

#include "absl/strings/str_cat.h"
#include "tests/server/raw_stream.h"
#include "tests/support/eventually.h"
#include "tests/support/local_server.h"

namespace gradpool::test {
namespace {

using enum absl::StatusCode;
using testing::ElementsAre;
using testing::HasSubstr;

template <typename Message>
Message Parse(const std::string& text) {
  Message message;
  if (!google::protobuf::TextFormat::ParseFromString(text, &message))
    throw std::invalid_argument(text);
  return message;
}

std::string BytesOf(const std::vector<float>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float)};
}

// A model "m" with w = [0, 0], and a dense accumulator "a" of any shape.
class ProtocolTest : public testing::Test {
 protected:
  explicit ProtocolTest(const ServerOptions& options = {.max_memory = 1 << 30})
      : server_(options) {}

  template <typename Response, typename Request>
  absl::StatusOr<Response> Unary(const std::string& method, const Request& request,
                                 std::chrono::milliseconds deadline = std::chrono::seconds(60)) {
    RawStream stream(server_.address(), PathOf(method), deadline);
    stream.Send(request);
    stream.StopSending();
    return stream.Receive<Response>();
  }

  // The opening frame of a push to "m", with `gradients` in protobuf's text format.
  static v1::ExchangeRequest PushFrame(const std::string& gradients, uint64_t payload_size,
                                       const std::string& payload, int64_t local_step = 0) {
    auto frame = Parse<v1::ExchangeRequest>(absl::StrCat(
        "request { push { name: 'm' worker: 'raw' local_step: ", local_step, gradients, " } }"));
    frame.set_payload_size(payload_size);
    frame.set_payload(payload);
    return frame;
  }

  static std::string Dense(const std::string& name, const std::string& tensor) {
    return absl::StrCat(" gradients { key: '", name, "' value { dense { ", tensor, " } } }");
  }

  static absl::Status FailureIn(const absl::StatusOr<v1::ExchangeResponse>& frame) {
    if (!frame.ok()) return absl::InternalError("no frame: " + frame.status().ToString());
    return {static_cast<absl::StatusCode>(frame->failure().code()), frame->failure().message()};
  }

  void ExpectUntouched() {
    const ModelInfo info = Must(model_.Info());
    EXPECT_EQ(info.step, 0);
    EXPECT_EQ(info.accepted + info.stale, 0);
    EXPECT_THAT(Must(model_.Pull()).variables.at("w").ToDoubles(), ElementsAre(0, 0));
    WaitUntil("nothing is in flight", [&] { return Must(client_.Info()).memory_in_flight == 0; });
  }

  const std::string pair_ = "dtype: DATA_TYPE_FLOAT32 shape: 2 payload_offset: 0";
  LocalServer server_;
  Client client_ = server_.Connect();
  Model model_ = Must(client_.OpenModel("m", {.variables = {{"w", Floats({0, 0})}},
                                              .optimizer = Sgd{.lr = 1},
                                              .settings = {.quorum = 1}}));
  Accumulator accumulator_ = Must(client_.OpenAccumulator("a"));
  RawStream exchange_{server_.address(), PathOf("Exchange")};
};

TEST_F(ProtocolTest, UnaryCallsAloneTrainAModel) {
  auto step = Parse<v1::StepRequest>("push { name: 'm' worker: 'raw'" +
                                     Dense("w", "dtype: DATA_TYPE_FLOAT32 shape: 2") + "}");
  (*step.mutable_push()->mutable_gradients())["w"].mutable_dense()->set_data(BytesOf({1, 2}));

  const auto response = Must(Unary<v1::StepResponse>("Step", step));

  EXPECT_TRUE(response.push().accepted());
  EXPECT_EQ(response.pull().step(), 1);
  EXPECT_EQ(response.pull().variables().at("w").data(), BytesOf({-1, -2}));
}

TEST_F(ProtocolTest, EveryMethodOfTheServiceIsServed) {
  const auto& service = *v1::AnyRequest::descriptor()->file()->service(0);
  for (int i = 0; i < service.method_count(); ++i) {
    const std::string method(service.method(i)->name());
    RawStream stream(server_.address(), PathOf(method));
    stream.SendBytes("\xff");
    while (stream.ReceiveBytes()) continue;
    EXPECT_TRUE(Fails(stream.Finish(), kInvalidArgument,
                      {std::string(service.method(i)->input_type()->full_name())}))
        << method;
  }
  ExpectUntouched();
}

TEST_F(ProtocolTest, AUnaryWaitIsExplainedJustBeforeItsDeadline) {
  const auto take = Parse<v1::TakeRequest>("name: 'a' num_required: 3");
  // A loaded machine may miss the moment between the answer and the deadline.
  WaitUntil("the answer beats the deadline", [&] {
    const auto taken = Unary<v1::TakeResponse>("Take", take, std::chrono::milliseconds(500));
    return static_cast<bool>(Fails(taken, kDeadlineExceeded, {"\"a\"", "0 of 3 gradients"}));
  });
}

TEST_F(ProtocolTest, ARepeatedUnaryTakeGetsTheSameResult) {
  Must(accumulator_.Apply(Floats({4}), 0));
  const auto take =
      Parse<v1::TakeRequest>("call { lane: 7 sequence: 1 } name: 'a' num_required: 1");
  for (int attempt = 0; attempt < 2; ++attempt) {
    EXPECT_EQ(Must(Unary<v1::TakeResponse>("Take", take)).gradient().dense().data(), BytesOf({4}));
  }
  EXPECT_EQ(Must(accumulator_.Info()).global_step, 1);
}

TEST_F(ProtocolTest, APayloadMayComeInChunksThatSplitAnElement) {
  const std::string payload = BytesOf({1, 2});
  exchange_.Send(PushFrame(Dense("w", pair_), 8, payload.substr(0, 1)));
  ASSERT_TRUE(Must(exchange_.Receive<v1::ExchangeResponse>()).proceed());
  for (const std::string& piece : {payload.substr(1, 5), std::string(), payload.substr(6)}) {
    v1::ExchangeRequest chunk;
    chunk.set_payload(piece);
    exchange_.Send(chunk);
  }
  EXPECT_TRUE(Must(exchange_.Receive<v1::ExchangeResponse>()).response().push().accepted());

  exchange_.Send(Parse<v1::ExchangeRequest>("request { pull { name: 'm' } }"));
  EXPECT_EQ(Must(exchange_.Receive<v1::ExchangeResponse>()).payload(), BytesOf({-1, -2}));
}

TEST_F(ProtocolTest, ALargeReplyFitsAStockClientsMessageLimit) {
  constexpr int64_t kFloats = 3'000'000;
  Must(accumulator_.Apply(Tensor::Full(DType::kFloat32, {kFloats}, 2), 0));
  exchange_.Send(Parse<v1::ExchangeRequest>("request { take { name: 'a' num_required: 1 } }"));
  const auto first = Must(exchange_.Receive<v1::ExchangeResponse>());
  std::string payload = first.payload();
  while (payload.size() < first.payload_size()) {
    payload += Must(exchange_.Receive<v1::ExchangeResponse>()).payload();
  }
  EXPECT_TRUE(payload == BytesOf(std::vector<float>(kFloats, 2)));
}

TEST_F(ProtocolTest, AStalePushIsAnsweredBeforeItsPayloadTravels) {
  Must(model_.Skip(0));
  exchange_.Send(PushFrame(Dense("w", pair_), 8, ""));
  const auto frame = Must(exchange_.Receive<v1::ExchangeResponse>());
  ASSERT_TRUE(frame.response().has_push());
  EXPECT_FALSE(frame.response().push().accepted());
}

TEST_F(ProtocolTest, BadInputIsNamedAndChangesNothing) {
  const std::string floats = "dtype: DATA_TYPE_FLOAT32 ";
  const struct {
    std::string gradients;
    uint64_t payload_size;
    const char* came;
    const char* expected;
  } kCases[] = {
      {Dense("w", "dtype: DATA_TYPE_FLOAT64 shape: 2 payload_offset: 0"), 16, "float64", "float32"},
      {Dense("w", "dtype: 99 shape: 2 payload_offset: 0"), 8, "99", "from 1 to 7"},
      {Dense("w", floats + "shape: 3 payload_offset: 0"), 12, "[3]", "[2]"},
      {Dense("w", floats + "shape: -2 payload_offset: 0"), 8, "-2", "negative"},
      {Dense("w", floats + "shape: [4294967296, 4294967296]"), 0, "4294967296", "overflow"},
      {Dense("w", floats + "shape: 2 data: 'abc'"), 0, "3 came", "8 bytes"},
      {Dense("w", pair_), 7, "only 7", "8 bytes"},
      {Dense("w", floats + "shape: 2 payload_offset: 18446744073709551612"), 8, "offset", "only 8"},
      {Dense("w", floats + "shape: 2 payload_offset: 2"), 12, "offset 2", "multiple of 4"},
      {Dense("w", pair_) + Dense("x", pair_), 8, "offset 0", "overlaps"},
      {Dense("x", pair_), 8, "\"x\"", "\"w\""},
      {" gradients { key: 'w' value {} }", 0, "empty", "`dense` or `sparse`"},
  };
  // Each is refused both from its header alone and when it comes whole, and the stream goes on.
  for (const auto& c : kCases) {
    for (const size_t sent : {uint64_t{0}, c.payload_size}) {
      exchange_.Send(PushFrame(c.gradients, c.payload_size, std::string(sent, '\0')));
      EXPECT_TRUE(Fails(FailureIn(exchange_.Receive<v1::ExchangeResponse>()), kInvalidArgument,
                        {"model \"m\"", c.came, c.expected}))
          << c.gradients;
    }
  }
  ExpectUntouched();
}

TEST_F(ProtocolTest, AnUnknownNameIsAnsweredWithTheKnownOnes) {
  const auto pulled = Unary<v1::PullResponse>("Pull", Parse<v1::PullRequest>("name: 'mm\\n'"));
  EXPECT_TRUE(Fails(pulled, kNotFound, {"\"mm\\x0a\"", "\"a\"", "\"m\""}));
}

TEST_F(ProtocolTest, ATerabyteIsRefusedFromItsHeader) {
  const std::string tensor = "dtype: DATA_TYPE_FLOAT32 shape: 274877906944 payload_offset: 0";
  for (const std::string& request :
       {"apply { name: 'a' gradient { dense { " + tensor + " } } }",
        "open_model { name: 'big' spec { variables { key: 'w' value { " + tensor + " } } } }"}) {
    exchange_.Send(
        Parse<v1::ExchangeRequest>("payload_size: 1099511627776 request {" + request + "}"));
    EXPECT_TRUE(Fails(FailureIn(exchange_.Receive<v1::ExchangeResponse>()), kResourceExhausted,
                      {"TiB", "--max-memory", "1 GiB"}));
  }
  ExpectUntouched();
}

TEST_F(ProtocolTest, WholeAStreamThatStopsHalfwayCountsForNothing) {
  exchange_.Send(PushFrame(Dense("w", pair_), 8, BytesOf({1})));
  ASSERT_TRUE(Must(exchange_.Receive<v1::ExchangeResponse>()).proceed());
  exchange_.StopSending();
  EXPECT_TRUE(Fails(FailureIn(exchange_.Receive<v1::ExchangeResponse>()), kInvalidArgument,
                    {"model \"m\"", "after 4 of its 8 bytes"}));
  ExpectUntouched();
}

TEST_F(ProtocolTest, APayloadLongerThanAnnouncedIsRefused) {
  exchange_.Send(PushFrame(Dense("w", pair_), 8, BytesOf({1, 2, 3})));
  EXPECT_TRUE(Fails(FailureIn(exchange_.Receive<v1::ExchangeResponse>()), kInvalidArgument,
                    {"payload_size is 8", "12 bytes came"}));
  ExpectUntouched();
}

TEST_F(ProtocolTest, AFrameThatIsCutShortAtAnyByteDoesNoHarm) {
  const std::string frame = PushFrame(Dense("w", pair_), 8, BytesOf({1, 2})).SerializeAsString();
  for (size_t length = 0; length < frame.size(); ++length) {
    RawStream stream(server_.address(), PathOf("Exchange"));
    stream.SendBytes(frame.substr(0, length));
    stream.StopSending();
    auto answer = stream.Receive<v1::ExchangeResponse>();
    if (answer.ok() && answer->proceed()) answer = stream.Receive<v1::ExchangeResponse>();
    EXPECT_TRUE(Fails(FailureIn(answer), kInvalidArgument)) << length;
  }
  ExpectUntouched();
}

TEST_F(ProtocolTest, AUnaryMessagePastItsLimitIsRefused) {
  auto push = Parse<v1::PushRequest>("name: 'm' worker: 'raw'");
  (*push.mutable_gradients())["w"].mutable_dense()->mutable_data()->resize(16 << 20);
  EXPECT_TRUE(Fails(Unary<v1::PushResponse>("Push", push), kResourceExhausted, {"16777216"}));
  ExpectUntouched();

  const Tensor large = Tensor::Zeros(DType::kFloat32, {(64 << 20) + 1});
  Must(client_.OpenModel("large", {.variables = {{"w", large}}, .optimizer = Sgd{}}));
  EXPECT_TRUE(Fails(Unary<v1::PullResponse>("Pull", Parse<v1::PullRequest>("name: 'large'")),
                    kResourceExhausted, {"256 MiB"}));
}

class ImpatientProtocolTest : public ProtocolTest {
 protected:
  ImpatientProtocolTest() : ProtocolTest({.stall_timeout = absl::Milliseconds(300)}) {}
};

TEST_F(ImpatientProtocolTest, UnblockedASenderThatStallsLosesItsReservation) {
  exchange_.Send(PushFrame(Dense("w", pair_), 8, ""));
  ASSERT_TRUE(Must(exchange_.Receive<v1::ExchangeResponse>()).proceed());
  const auto frame = exchange_.Receive<v1::ExchangeResponse>();
  EXPECT_TRUE(Fails(FailureIn(frame), kDeadlineExceeded, {"stalled", "0 of its 8 bytes"}));
  EXPECT_TRUE(Must(frame).failure().retry());
  ExpectUntouched();
}

TEST_F(ImpatientProtocolTest, UnblockedASenderThatTricklesLosesItsReservation) {
  exchange_.Send(Parse<v1::ExchangeRequest>(
      "payload_size: 4000000 request { apply { name: 'a' gradient { dense { "
      "dtype: DATA_TYPE_FLOAT32 shape: 1000000 payload_offset: 0 } } } }"));
  ASSERT_TRUE(Must(exchange_.Receive<v1::ExchangeResponse>()).proceed());

  WaitUntil("the reservation is gone", [&] {
    exchange_.Send(Parse<v1::ExchangeRequest>("payload: 'x'"));
    return Must(client_.Info()).memory_in_flight == 0;
  });

  const auto frame = exchange_.Receive<v1::ExchangeResponse>();
  EXPECT_TRUE(Fails(FailureIn(frame), kDeadlineExceeded, {"stalled", "of its 4000000 bytes"}));
  EXPECT_EQ(Must(accumulator_.Info()).num_accumulated, 0);
}

TEST_F(ProtocolTest, HealthSaysServingUntilTheShutdown) {
  const std::string serving = "\x08\x01";
  const std::string not_serving = "\x08\x02";
  RawStream check(server_.address(), "/grpc.health.v1.Health/Check");
  check.SendBytes("");
  EXPECT_EQ(check.ReceiveBytes(), serving);
  RawStream unknown(server_.address(), "/grpc.health.v1.Health/Check");
  unknown.SendBytes("\x0a\x01x");
  EXPECT_TRUE(Fails(unknown.Finish(), kNotFound));

  RawStream watch(server_.address(), "/grpc.health.v1.Health/Watch");
  watch.SendBytes("\x0a\x1cgradpool.v1.ParameterService");
  EXPECT_EQ(watch.ReceiveBytes(), serving);
  server_.Close();
  EXPECT_EQ(watch.ReceiveBytes(), not_serving);
}

TEST_F(ProtocolTest, ReflectionListsAndDescribesTheService) {
  RawStream stream(server_.address(),
                   "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo");
  stream.SendBytes("\x3a\x01*");  // list_services
  EXPECT_THAT(stream.ReceiveBytes().value(), HasSubstr("gradpool.v1.ParameterService"));
  stream.SendBytes("\x22\x1cgradpool.v1.ParameterService");  // file_containing_symbol
  EXPECT_THAT(stream.ReceiveBytes().value(), HasSubstr("OpenModelRequest"));
}

}  // namespace
}  // namespace gradpool::test
