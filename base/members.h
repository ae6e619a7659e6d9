// Lists a type's members, so that it can be sent to a standby.
#pragma once

#include <type_traits>

namespace gradpool {

// Leaves out constants, which whoever reads the archive has given to the constructor.
template <typename Archive, typename... Members>
void ArchiveMembers(Archive& archive, Members&... members) {
  const auto add = [&]<typename Member>(Member& member) {
    if constexpr (!std::is_const_v<Member>) archive(member);
  };
  (add(members), ...);
}

}  // namespace gradpool

// For the public section of a class, whose members it names in their order. It does not compile if
// one is missing. Structs are listed in server/failover/packing.cc instead.
#define GP_MEMBERS(...)                               \
  template <typename Archive>                         \
  void serialize(Archive& archive) { /* NOLINT */     \
    auto& [__VA_ARGS__] = *this;                      \
    ::gradpool::ArchiveMembers(archive, __VA_ARGS__); \
  }
