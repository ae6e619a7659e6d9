#include "wire/network/address.h"

#include <arpa/inet.h>

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "base/status.h"
#include "base/text/text.h"

namespace gradpool::wire {

absl::StatusOr<Address> Address::Parse(std::string_view text, int default_port) {
  const auto malformed = [&](const char* fault) {
    return InvalidArgument("the address %s %s; write HOST:PORT, such as 127.0.0.1:%d", Quote(text),
                           fault, default_port);
  };
  std::string host(text);
  absl::StripAsciiWhitespace(&host);
  if (host.empty()) return malformed("is empty");
  if (absl::StrContains(host, "://")) return malformed("has a scheme");

  // A number alone is meant as a port, though a resolver would take it for a host.
  if (std::ranges::all_of(host, absl::ascii_isdigit)) host.insert(0, ":");

  Address address = {.port = default_port};
  const size_t colon = host.rfind(':');
  const bool bracketed = host.front() == '[';
  if (colon != std::string::npos &&
      (bracketed ? host[colon - 1] == ']' : host.find(':') == colon)) {
    if (!absl::SimpleAtoi(host.substr(colon + 1), &address.port) || address.port < 0 ||
        address.port > 65535) {
      return malformed("has no port from 0 to 65535 after its colon");
    }
    host.resize(colon);
  }
  if (bracketed && host.back() == ']') host = host.substr(1, host.size() - 2);
  const bool is_host = std::ranges::all_of(
      host, [](char c) { return absl::ascii_isalnum(c) || absl::StrContains(".-_:%", c); });
  in6_addr parsed{};
  const bool is_bad_ipv6 =
      absl::StrContains(host, ':') &&
      inet_pton(AF_INET6, host.substr(0, host.find('%')).c_str(), &parsed) != 1;
  if (!is_host || is_bad_ipv6) return malformed("has no valid host");
  address.host = host.empty() ? "127.0.0.1" : host;
  return address;
}

std::string Address::ToString() const {
  return absl::StrContains(host, ':') ? absl::StrFormat("[%s]:%d", host, port)
                                      : absl::StrFormat("%s:%d", host, port);
}

bool Address::IsLoopback() const {
  in_addr v4{};
  in6_addr v6{};
  if (inet_pton(AF_INET, host.c_str(), &v4) == 1) return ntohl(v4.s_addr) >> 24 == 127;
  if (inet_pton(AF_INET6, host.c_str(), &v6) == 1) return IN6_IS_ADDR_LOOPBACK(&v6);
  return absl::EqualsIgnoreCase(host, "localhost");
}

}  // namespace gradpool::wire
