#include "client/directory.h"

#include <netinet/in.h>
#include <poll.h>
#include <sys/socket.h>

#include "absl/strings/str_cat.h"
#include "base/system/descriptor.h"
#include "base/threads/clock.h"
#include "tests/support/matchers.h"
#include "wire/security/credentials.h"

namespace gradpool::client {
namespace {

// A port on loopback that answers nothing, but shows whether it was dialled.
class SilentPort {
 public:
  SilentPort() {
    sockaddr_in own = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof own;
    auto* const generic = reinterpret_cast<sockaddr*>(&own);
    EXPECT_TRUE(bind(socket_.number(), generic, size) == 0 && listen(socket_.number(), 8) == 0 &&
                getsockname(socket_.number(), generic, &size) == 0);
    address = absl::StrCat("127.0.0.1:", ntohs(own.sin_port));
  }

  bool WasDialled() const {
    pollfd waiting = {socket_.number(), POLLIN};
    return poll(&waiting, 1, 0) == 1;
  }

  std::string address;

 private:
  Descriptor socket_{socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)};
};

TEST(Directory, SurvivesALateAnswerThatNamesADeadStandby) {
  const SilentPort primary, living, dead;
  const auto directory =
      std::make_shared<Directory>(std::vector{test::Must(wire::Address::Parse(primary.address))},
                                  test::Must(wire::Credentials::Open({})));
  for (const SilentPort* standby : {&living, &dead}) {
    v1::PresenceResponse heartbeat;
    v1::ShardSeats& seats = *heartbeat.add_seats();
    seats.set_term(2);
    seats.set_primary(primary.address);
    seats.set_standby(standby->address);
    directory->Hear(heartbeat);
  }
  const absl::Time deadline = MonotonicNow() + absl::Minutes(1);
  while (!living.WasDialled() && MonotonicNow() < deadline) directory->Look(absl::Milliseconds(10));
  EXPECT_TRUE(living.WasDialled());
}

}  // namespace
}  // namespace gradpool::client
