#include "wire/network/address.h"

#include "tests/support/local_server.h"

namespace gradpool::test {
namespace {

TEST(AddressTest, IsReadAsPeopleWriteIt) {
  const struct {
    const char* text;
    const char* meant;
    bool is_loopback;
  } kCases[] = {
      {"127.0.0.1:80", "127.0.0.1:80", true},
      {" LocalHost\n", "LocalHost:7411", true},
      {":0", "127.0.0.1:0", true},
      {"7500", "127.0.0.1:7500", true},
      {"[::1]:9", "[::1]:9", true},
      {"[::1]", "[::1]:7411", true},
      {"::1", "[::1]:7411", true},
      {"0.0.0.0:1", "0.0.0.0:1", false},
      {"[::]:1", "[::]:1", false},
      {"127.0.0.1.example", "127.0.0.1.example:7411", false},
  };
  for (const auto& c : kCases) {
    const wire::Address address = Must(wire::Address::Parse(c.text));
    EXPECT_EQ(address.ToString(), c.meant);
    EXPECT_EQ(address.IsLoopback(), c.is_loopback) << c.text;
  }
}

TEST(AddressTest, AMalformedOneIsRefusedWithAnExample) {
  for (const char* text :
       {"", "a:", "a:b", "a:65536", "a:-1", "http://a:1", "a b:1", "[::1", "[", "a:1:2", "a/b"}) {
    EXPECT_TRUE(
        Fails(wire::Address::Parse(text), absl::StatusCode::kInvalidArgument, {"HOST:PORT"}))
        << text;
  }
}

TEST(AddressTest, APortInUseIsAnErrorUntilItsServerCloses) {
  LocalServer first;
  EXPECT_TRUE(Fails(Server::Start({.listen = first.address()}),
                    absl::StatusCode::kFailedPrecondition, {first.address(), "already in use"}));
  first.Close();
  EXPECT_TRUE(Server::Start({.listen = first.address()}).ok());
}

}  // namespace
}  // namespace gradpool::test
