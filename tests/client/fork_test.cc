// Which sockets a forked child keeps.
#include <arpa/inet.h>
#include <fcntl.h>
#include <sys/socket.h>

#include <bitset>

#include "base/system/descriptor.h"
#include "tests/client/daemon.h"
#include "tests/client/helpers.h"
#include "tests/server/keys.h"

namespace gradpool::test {
namespace {

using Numbers = std::bitset<1024>;

template <typename Predicate>
Numbers DescriptorsThat(Predicate holds) {
  Numbers numbers;
  for (size_t i = 0; i < numbers.size(); ++i) numbers[i] = holds(static_cast<int>(i));
  return numbers;
}

Numbers Connected() {
  return DescriptorsThat([](int number) {
    sockaddr_storage peer;
    socklen_t size = sizeof peer;
    return getpeername(number, reinterpret_cast<sockaddr*>(&peer), &size) == 0;
  });
}

Numbers ClosedOnExec() {
  return DescriptorsThat([](int number) { return fcntl(number, F_GETFD) == FD_CLOEXEC; });
}

template <typename Check>
bool HoldsInAChild(Check check) {
  const pid_t child = fork();
  if (child == 0) _exit(check() ? 0 : 1);
  int status = -1;
  waitpid(child, &status, 0);
  return status == 0;
}

// `use` is bind or connect. The port is that of `address`.
Descriptor TcpSocket(decltype(&connect) use, const char* host, const std::string& address) {
  const auto port = static_cast<uint16_t>(std::stoi(address.substr(address.rfind(':') + 1)));
  const sockaddr_in place = {AF_INET, htons(port), {inet_addr(host)}};
  Descriptor opened(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  EXPECT_EQ(use(opened.number(), reinterpret_cast<const sockaddr*>(&place), sizeof place), 0);
  return opened;
}

void ExpectAChildToLetGo(const std::string& address,
                         const ClientOptions& options = {.timeout = kPatience}) {
  const Numbers before = Connected();
  const Model model =
      Must(Must(Connect(address, options)).OpenModel("m", VectorModel(kChunkedSize)));
  const NamedGradients ones = {{"w", Filled(kChunkedSize, 1)}};
  Must(model.Step(ones, 0));
  const Numbers clients = Connected() & ~before;
  ASSERT_GE(clients.count(), 2) << "heartbeats have a connection of their own";

  EXPECT_TRUE(HoldsInAChild([&] { return (Connected() & clients).none(); }));
  EXPECT_TRUE(HoldsInAChild([&] { return (ClosedOnExec() & clients) == clients; }));

  EXPECT_TRUE(IsAll(Must(model.Step(ones, 1)).variables.at("w"), -2));
  EXPECT_EQ(Connected() & clients, clients);
}

TEST(ForkTest, AChildLetsGoOfTcpAndUnixSockets) {
  const Daemon daemon;
  ExpectAChildToLetGo(daemon.address(),
                      {.timeout = kPatience, .transport = Transport::kSharedMemory});
}

TEST(ForkTest, AChildLetsGoOfAServerThatIsKnownByName) {
  const Daemon daemon;
  ExpectAChildToLetGo(absl::StrReplaceAll(daemon.address(), {{"127.0.0.1", "localhost"}}));
}

TEST(ForkTest, AChildLetsGoOverIpv6) {
  const sockaddr_in6 loopback = {.sin6_family = AF_INET6, .sin6_addr = in6addr_loopback};
  const Descriptor probe(socket(AF_INET6, SOCK_STREAM | SOCK_CLOEXEC, 0));
  if (bind(probe.number(), reinterpret_cast<const sockaddr*>(&loopback), sizeof loopback) != 0) {
    GTEST_SKIP() << "this host has no ::1";
  }
  const Daemon daemon("[::1]:0", {});
  ExpectAChildToLetGo(daemon.address());
}

TEST(ForkTest, AChildLetsGoOverTls) {
  const Keys keys;
  const Daemon daemon("127.0.0.1:0", {"--tls-cert", keys / "server.crt", "--tls-key",
                                      keys / "server.key", "--token-file", keys / "token"});
  ExpectAChildToLetGo(daemon.address(), keys.ForClient());
}

TEST(ForkTest, AChildLetsGoOfEveryShard) {
  const Cluster cluster(3);
  ExpectAChildToLetGo(cluster.address());
}

TEST(ForkTest, AChildKeepsTheProgramsOwnSockets) {
  const Daemon daemon;
  const Model model = Open(daemon, "a", ScalarModel());
  const Descriptor listener = TcpSocket(bind, "127.0.0.2", daemon.address());
  ASSERT_EQ(listen(listener.number(), 1), 0);
  const Descriptor same_port = TcpSocket(connect, "127.0.0.2", daemon.address());
  const Descriptor same_server = TcpSocket(connect, "127.0.0.1", daemon.address());
  int ends[2];
  ASSERT_EQ(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends), 0);
  const Descriptor near(ends[0]);
  const Descriptor far(ends[1]);

  for (const Descriptor* own : {&same_port, &same_server, &near, &far}) {
    EXPECT_TRUE(HoldsInAChild([&] { return Connected().test(own->number()); }));
  }
}

}  // namespace
}  // namespace gradpool::test
