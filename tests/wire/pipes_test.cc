#include "wire/pipes/pipes.h"

#include <netinet/in.h>
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>

#include "tests/support/matchers.h"

namespace gradpool::wire {
namespace {

using test::Fails;
using test::Must;

constexpr uint64_t kTicket = 42;

// Both ends of a stream's pipes, on loopback.
struct Ends {
  Ends(const std::string& client_key, const std::string& server_key) {
    const Descriptor listener(socket(AF_INET, SOCK_STREAM, 0));
    sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof address;
    EXPECT_EQ(bind(listener.number(), reinterpret_cast<sockaddr*>(&address), size), 0);
    EXPECT_EQ(listen(listener.number(), SOMAXCONN), 0);
    EXPECT_EQ(getsockname(listener.number(), reinterpret_cast<sockaddr*>(&address), &size), 0);
    for (size_t i = 0; i < Pipes::kCount; ++i) {
      auto pipe = Must(Pipe::Connect({"127.0.0.1", ntohs(address.sin_port)}, kTicket, client_key));
      Descriptor accepted(accept4(listener.number(), nullptr, nullptr, SOCK_NONBLOCK));
      for (pollfd opening = {accepted.number(), POLLIN}; poll(&opening, 1, 0) == 0;)
        Must(pipe->Greet());
      EXPECT_EQ(TakeTicket(accepted.number()), kTicket);
      first = first != nullptr ? first : pipe.get();
      client.Add(std::move(pipe));
      server.Add(Pipe::Accept(std::move(accepted), server_key));
    }
  }

  absl::Status MoveUntil(const std::function<bool()>& is_done) {
    absl::Status status;
    while (status.ok() && !is_done()) {
      status.Update(client.Move().status());
      status.Update(server.Move().status());
    }
    return status;
  }

  absl::Status Open() {
    return MoveUntil([&] { return client.is_open() && server.is_open(); });
  }

  Pipes client;
  Pipes server;
  Pipe* first = nullptr;  // Of the client's.
};

PayloadWriter PayloadOf(const Tensor& tensor) {
  PayloadWriter payload;
  v1::Tensor message;
  payload.Put(tensor, message);
  return payload;
}

TEST(PipesTest, SkipWhatIsLeftOfAPayloadThatEitherEndGaveUp) {
  for (const char* key : {"", "a key of at least sixteen bytes"}) {
    Ends ends(key, key);
    Must(ends.Open());
    for (uint64_t call = 1; call <= 9; ++call) {
      const Tensor tensor =
          Tensor::Full(DType::kFloat32, {(8 << 20) + 1}, static_cast<double>(call));
      PayloadBuffer buffer = Must(PayloadBuffer::Allocate(tensor.byte_size()));
      ends.client.Send(call, PayloadOf(tensor));
      while (Must(ends.client.Move())) continue;
      if (call % 3 == 1) continue;
      ends.server.Receive(call, buffer);
      Must(ends.MoveUntil([&] { return call % 3 == 2 ? buffer.filled() > 0 : buffer.is_whole(); }));
      ends.server.Stop();
      if (call % 3 == 2) continue;
      EXPECT_TRUE(std::equal(buffer.data(), buffer.data() + buffer.size(), tensor.data()));
      EXPECT_FALSE(ends.client.is_sending());
    }
  }
}

TEST(PipesTest, DeliverWhatWasSentBeforeTheSenderClosedThem) {
  for (const char* key : {"", "a key of at least sixteen bytes"}) {
    Ends ends(key, key);
    Must(ends.Open());
    const Tensor tensor = Tensor::Full(DType::kFloat32, {1000}, 7);
    PayloadBuffer buffer = Must(PayloadBuffer::Allocate(tensor.byte_size()));
    for (const uint64_t call : {1, 2}) {  // The first pipe has both, and the rest end at once.
      ends.server.Send(call, PayloadOf(tensor));
      while (ends.server.is_sending()) Must(ends.server.Move());
    }
    ends.server = Pipes();
    ends.client.Receive(2, buffer);
    Must(ends.MoveUntil([&] { return buffer.is_whole(); }));
    EXPECT_TRUE(std::equal(buffer.data(), buffer.data() + buffer.size(), tensor.data()));

    PayloadBuffer never = Must(PayloadBuffer::Allocate(8));
    ends.client.Receive(3, never);
    EXPECT_TRUE(Fails(ends.MoveUntil([] { return false; }), absl::StatusCode::kUnavailable));
  }
}

TEST(PipesTest, OpenOnlyWithTheSameKey) {
  const std::string key(32, 'a');
  EXPECT_TRUE(Fails(Ends(key, std::string(32, 'b')).Open(), absl::StatusCode::kUnavailable));
}

TEST(PipesTest, RefuseAChunkThatThePayloadDoesNotLack) {
  using Chunk = std::array<uint32_t, 6>;  // A header, and 8 bytes.
  const Chunk last = {1, 0, 1, 8};
  for (const Chunk& second : {last, Chunk{1, 0, 2, 8}, Chunk{1, 0, 0, 8}}) {
    Ends ends("", "");
    Must(ends.Open());
    PayloadBuffer buffer = Must(PayloadBuffer::Allocate(Pipes::kChunkBytes + 8));
    ends.server.Receive(1, buffer);
    std::array chunks = {last, second};
    iovec both = {chunks.data(), sizeof chunks};
    ASSERT_EQ(Must(ends.first->Write({&both, 1})), sizeof chunks);
    EXPECT_TRUE(Fails(ends.MoveUntil([] { return false; }), absl::StatusCode::kInvalidArgument));
    EXPECT_EQ(buffer.filled(), 8);
  }
}

TEST(PipesTest, FailWithNoSignalOnceTheOtherEndHasGone) {
  for (const char* key : {"", "a key of at least sixteen bytes"}) {
    Ends ends(key, key);
    Must(ends.Open());
    ends.server = Pipes();
    ends.client.Send(1, PayloadOf(Tensor::Full(DType::kFloat32, {8 << 20}, 1)));
    for (int i = 0; i < 2; ++i)
      EXPECT_TRUE(Fails(ends.MoveUntil([] { return false; }), absl::StatusCode::kUnavailable));
  }
}

}  // namespace
}  // namespace gradpool::wire
