// What a client can do to the server through shared memory, if it ignores the rules.
#include <fcntl.h>
#include <google/protobuf/text_format.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cmath>
#include <cstring>
#include <limits>
#include <random>
#include <thread>

#include "absl/strings/str_cat.h"
#include "server/shared_memory/shared_payloads.h"
#include "tests/server/raw_stream.h"
#include "tests/support/eventually.h"
#include "tests/support/local_server.h"
#include "wire/frames/frame.h"
#include "wire/shared_memory/segment.h"
#include "wire/shared_memory/segment_socket.h"
#include "wire/shared_memory/shortcut.h"

namespace gradpool::test {
namespace {

using enum absl::StatusCode;

constexpr int64_t kSize = 1 << 16;
constexpr int64_t kBytes = kSize * sizeof(float);
constexpr int64_t kRows = 1024;

v1::ExchangeRequest ParsedFrame(const std::string& text) {
  v1::ExchangeRequest frame;
  if (!google::protobuf::TextFormat::ParseFromString(text, &frame))
    throw std::invalid_argument(text);
  return frame;
}

std::string Await(const Descriptor& socket) {
  std::optional<wire::SocketMessage> message;
  WaitUntil("the socket has word",
            [&] { return (message = wire::ReceiveMessage(socket)).has_value(); });
  return message->bytes;
}

class SegmentsTest : public testing::Test {
 protected:
  SegmentsTest() {
    offer_ = Ask("request { describe_server {} } wants_shared_memory: true").offer();
    socket_ = Must(wire::ConnectOnHost(offer_.socket_name()));
    wire::SendMessage(socket_, offer_.password());
    EXPECT_EQ(Await(socket_), offer_.countersign());
    std::fill_n(reinterpret_cast<float*>(segment_->data()), kSize, 1);
    Attach(socket_, 1, segment_->file());
  }

  static void Attach(const Descriptor& socket, uint64_t id, const Descriptor& file = Descriptor()) {
    wire::SendMessage(socket, wire::BytesOfId(id), file);
  }

  v1::ExchangeResponse Ask(const std::string& text) {
    exchange_.Send(ParsedFrame(text));
    return Must(exchange_.Receive<v1::ExchangeResponse>());
  }

  v1::ExchangeResponse Step(const std::string& gradient, const std::string& extents,
                            uint64_t payload_size) {
    return Ask(
        absl::StrCat("request { step { only_named: true push { name: 'm' worker: 'raw' "
                     "gradients { key: 'w' value { ",
                     gradient, " } } } } } payload_size: ", payload_size, extents));
  }

  v1::ExchangeResponse DenseStep(uint64_t id, uint64_t offset = 0, uint64_t size = kBytes) {
    return Step(
        absl::StrCat("dense { dtype: DATA_TYPE_FLOAT32 payload_offset: 0 shape: ", kSize, " }"),
        ExtentOf(id, offset, size), kBytes);
  }

  static std::string ExtentOf(uint64_t id, uint64_t offset, uint64_t size) {
    return absl::StrCat(" extents { segment: ", id, " offset: ", offset, " size: ", size, " }");
  }

  static absl::Status FailureIn(const v1::ExchangeResponse& frame) {
    return {static_cast<absl::StatusCode>(frame.failure().code()), frame.failure().message()};
  }

  // No value if the stream does not take it.
  std::optional<wire::Shortcut> OpenShortcut(const std::string& password) {
    Descriptor socket = Must(wire::ConnectOnHost(offer_.socket_name()));
    wire::SendMessage(socket, password + wire::BytesOfId(7));
    if (!Ask("request { describe_server {} } shortcut: 7").has_shortcut()) return std::nullopt;
    return wire::Shortcut(std::move(socket));
  }

  std::vector<double> Weights() const { return Must(model_.Pull()).variables.at("w").ToDoubles(); }

  LocalServer server_{{.max_memory = 1 << 30}};
  Model model_ = Must(server_.Connect().OpenModel(
      "m", {.variables = {{"w", Tensor::Zeros(DType::kFloat32, {kSize})}},
            .optimizer = Sgd{.lr = 1, .momentum = 0.5},
            .settings = {.quorum = 1, .max_staleness = std::nullopt}}));
  RawStream exchange_{server_.address(), PathOf("Exchange")};
  std::unique_ptr<wire::Segment> segment_ = Must(wire::Segment::Create(kBytes + 64));
  v1::SharedMemoryOffer offer_;
  Descriptor socket_;
};

TEST_F(SegmentsTest, ASegmentCannotShrinkOrLoseItsPagesOnceTheServerHasIt) {
  EXPECT_TRUE(DenseStep(1).response().step().push().accepted());

  const int file = segment_->file().number();
  EXPECT_NE(ftruncate(file, 0), 0);
  EXPECT_NE(fallocate(file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, kBytes), 0);

  EXPECT_TRUE(DenseStep(1).response().step().push().accepted());
  EXPECT_THAT(Weights(), testing::Each(-2.5));
}

TEST_F(SegmentsTest, WhatCouldShrinkOrHasNoPagesIsNotTaken) {
  const Descriptor unsealable(memfd_create("test", 0));
  ASSERT_EQ(fallocate(unsealable.number(), 0, 0, kBytes), 0);
  const Descriptor hollow(memfd_create("test", MFD_ALLOW_SEALING));
  ASSERT_EQ(ftruncate(hollow.number(), int64_t{1} << 40), 0);
  const Descriptor padded(memfd_create("test", MFD_ALLOW_SEALING));
  ASSERT_EQ(ftruncate(padded.number(), kBytes), 0);
  ASSERT_EQ(fallocate(padded.number(), FALLOC_FL_KEEP_SIZE, kBytes, kBytes), 0);
  const Descriptor empty(memfd_create("test", MFD_ALLOW_SEALING));
  const Descriptor program(open("/proc/self/exe", O_RDONLY));
  uint64_t id = 1;
  for (const Descriptor* file : {&unsealable, &hollow, &padded, &empty, &program}) {
    Attach(socket_, ++id, *file);
    const v1::ExchangeResponse answer = DenseStep(id);
    EXPECT_TRUE(answer.segment_unknown() && answer.failure().retry()) << id;
  }
  EXPECT_EQ(Must(model_.Info()).accepted, 0);
}

TEST_F(SegmentsTest, ExtentsMustLieInTheirSegmentAndMakeUpThePayload) {
  for (const uint64_t offset : {uint64_t{65}, uint64_t{kBytes}, UINT64_MAX - 3})
    EXPECT_TRUE(Fails(FailureIn(DenseStep(1, offset)), kInvalidArgument, {"its segment"}));
  for (const uint64_t size : {int64_t{0}, kBytes - 4, kBytes + 4})
    EXPECT_TRUE(Fails(FailureIn(DenseStep(1, 0, size)), kInvalidArgument, {"must add up"}));
  EXPECT_EQ(Must(model_.Info()).accepted, 0);

  std::memmove(segment_->data() + 1, segment_->data(), kBytes);
  EXPECT_TRUE(DenseStep(1, /*offset=*/1).response().step().push().accepted());
  EXPECT_THAT(Weights(), testing::Each(-1));
}

TEST_F(SegmentsTest, AResponseThatDoesNotFitItsInboxComesInFrames) {
  const auto small = Must(wire::Segment::Create(kBytes / 2));
  Attach(socket_, 2, small->file());
  EXPECT_TRUE(Ask("request { pull { name: 'm' } } inbox: 1").payload_in_inbox());
  for (const char* inbox : {"2", "3"}) {
    const auto answer = Ask(absl::StrCat("request { pull { name: 'm' } } inbox: ", inbox));
    EXPECT_FALSE(answer.payload_in_inbox());
    EXPECT_EQ(answer.payload().size(), kBytes);
  }
}

TEST_F(SegmentsTest, ALookupLeavesItsInboxAloneUnlessTheWholeAnswerFits) {
  Must(server_.Connect().OpenModel("rows", {.tables = {{"t", {.dim = 1024}}}, .optimizer = Sgd{}}));
  // The row fits, and the byte that says that it was not found does not.
  const auto tight = Must(wire::Segment::Create(4096));
  Attach(socket_, 2, tight->file());

  const auto answer =
      Ask("request { lookup { name: 'rows' ids { key: 't' value { dtype: DATA_TYPE_INT64 shape: 1 "
          "data: '12345678' } } } } inbox: 2");

  EXPECT_EQ(answer.payload().size(), 4097);
  EXPECT_EQ(std::count(tight->data(), tight->data() + 4096, std::byte{0}), 4096);
}

TEST(SharedPayloadsTest, AnInboxCanBeTakenBackOnlyWhileNoHandlerHoldsIt) {
  const auto poller = Must(Poller::Start(1));
  const auto segments = Must(server::Segments::Start(*poller));
  v1::SharedMemoryOffer offer;
  segments->Offer(offer);
  const Descriptor socket = Must(wire::ConnectOnHost(offer.socket_name()));
  wire::SendMessage(socket, offer.password());
  Await(socket);
  wire::SendMessage(socket, wire::BytesOfId(1), Must(wire::Segment::Create(kBytes))->file());

  for (const bool is_writing : {false, true}) {
    server::SharedPayloads shared(segments.get(), ParsedFrame("inbox: 1"));
    const auto lent = shared.inbox();
    ASSERT_FALSE(lent.expired());
    const auto held = is_writing ? lent.lock() : nullptr;
    EXPECT_EQ(shared.TakeInboxBack(), !is_writing);
    EXPECT_EQ(lent.expired(), !is_writing);
  }
}

TEST_F(SegmentsTest, OnlyWhoHasThePasswordCanAttachAndOnlyItsOwnerCanDetach) {
  const auto other = Must(wire::Segment::Create(kBytes));
  const Descriptor stranger = Must(wire::ConnectOnHost(offer_.socket_name()));
  wire::SendMessage(stranger, offer_.countersign());
  Attach(stranger, 2, other->file());
  EXPECT_EQ(Await(stranger), "");

  const Descriptor neighbour = Must(wire::ConnectOnHost(offer_.socket_name()));
  wire::SendMessage(neighbour, offer_.password());
  Await(neighbour);
  Attach(neighbour, 1);
  Attach(neighbour, 1, other->file());

  EXPECT_TRUE(DenseStep(2).segment_unknown());
  EXPECT_TRUE(DenseStep(1).response().step().push().accepted());
  EXPECT_THAT(Weights(), testing::Each(-1));
}

TEST_F(SegmentsTest, AShortcutNeedsThePasswordAndSendsWhatIsLargeBackToTheStream) {
  using enum wire::Shortcut::Event::Kind;
  EXPECT_FALSE(OpenShortcut(offer_.countersign()));
  const wire::Shortcut shortcut = OpenShortcut(offer_.password()).value();

  shortcut.Send(wire::MakeFrame(ParsedFrame("request { pull { name: 'm' } } inbox: 1")));
  v1::ExchangeResponse answer;
  Must(wire::ParseMessage(shortcut.Next(kPatience).frame, answer));
  EXPECT_TRUE(answer.payload_in_inbox());

  shortcut.Send(wire::MakeFrame(ParsedFrame("request { pull { name: 'm' } }")));
  EXPECT_EQ(shortcut.Next(kPatience).kind, kDetour);
  EXPECT_EQ(Must(exchange_.Receive<v1::ExchangeResponse>()).payload().size(), kBytes);
}

TEST_F(SegmentsTest, AClientThatNeverReadsItsShortcutLosesItsStream) {
  const wire::Shortcut shortcut = OpenShortcut(offer_.password()).value();
  const grpc::ByteBuffer unknown_method = wire::MakeFrame(ParsedFrame("request {}"));
  const std::jthread flood([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) shortcut.Send(unknown_method);
  });

  EXPECT_TRUE(Fails(exchange_.Receive<v1::ExchangeResponse>(), kCancelled, {"shortcut"}));
  EXPECT_THAT(Weights(), testing::Each(0));
}

TEST_F(SegmentsTest, StrangersThatSayNothingCannotKeepAWorkerOut) {
  std::vector<Descriptor> strangers(300);
  for (Descriptor& stranger : strangers) stranger = Must(wire::ConnectOnHost(offer_.socket_name()));
  EXPECT_EQ(Await(strangers.front()), "");
  ClientOptions insisting;
  insisting.transport = Transport::kSharedMemory;
  Must(Connect(server_.address(), insisting));
}

TEST_F(SegmentsTest, ScribblingDoesNoMoreThanABadPushCould) {
  std::memset(segment_->data(), 0, kBytes);
  std::atomic<bool> is_over = false;
  std::thread scribbler([&] {
    // Each word is NaN as a float, and makes an index that is far out of range.
    auto* words = reinterpret_cast<volatile uint32_t*>(segment_->data());
    // It never yields, or on a busy machine it would hardly run.
    for (std::minstd_rand random; !is_over;) {
      const size_t at = random() % (3 * kRows);
      for (const uint32_t word : {0xFFFFFFFF, 0U}) {
        for (int held = 0; held < 2000; ++held) words[at] = word;
      }
    }
  });
  const std::string slices =
      absl::StrCat("sparse { indices { dtype: DATA_TYPE_INT64 payload_offset: 0 shape: ", kRows,
                   " } values { dtype: DATA_TYPE_FLOAT32 payload_offset: ", 8 * kRows,
                   " shape: ", kRows, " } }");
  int accepted = 0;
  int refused = 0;
  WaitUntil("many pushes have met each fate", [&] {
    for (const auto& answer : {DenseStep(1), Step(slices, ExtentOf(1, 0, kBytes), kBytes)}) {
      EXPECT_THAT(FailureIn(answer).code(), testing::AnyOf(kOk, kInvalidArgument));
      ++(answer.has_response() ? accepted : refused);
    }
    return std::min(accepted, refused) >= 50;
  });
  is_over = true;
  scribbler.join();

  const ModelState state = Must(model_.StateDict());
  EXPECT_EQ(state.step, accepted);
  EXPECT_THAT(Weights(), testing::Each(0));
  EXPECT_THAT(state.optimizer_state.at("w").at("momentum_buffer").ToDoubles(), testing::Each(0));
}

TEST_F(SegmentsTest, ASmallPushCannotUnpackToMoreThanTheBudget) {
  const auto answer = Step(
      "top_k { shape: 1000000000000 positions { dtype: DATA_TYPE_INT32 shape: 0 } "
      "values { dtype: DATA_TYPE_FLOAT32 shape: 0 } }",
      "", 0);
  EXPECT_TRUE(Fails(FailureIn(answer), kResourceExhausted, {"--max-memory"}));
}

}  // namespace
}  // namespace gradpool::test
