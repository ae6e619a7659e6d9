// The Link stream: another shard's notes.
#include <algorithm>
#include <memory>

#include "gradpool/v1/cluster.pb.h"
#include "server/network/links.h"
#include "server/sessions/session.h"
#include "wire/frames/frame.h"

namespace gradpool::server {
namespace {

class LinkSession final : public Session {
 public:
  using Session::Session;

 private:
  void Begin() override {
    if (host().links != nullptr) return ReadNext();
    Finish(FailedPrecondition("it is a lone server; start it with --shard and --shards"));
  }

  void ReadNext() {
    Read([this](const grpc::ByteBuffer* message) {
      if (message == nullptr) return Finish(absl::OkStatus());
      const auto request = std::make_shared<v1::LinkRequest>();
      if (const absl::Status status = wire::ParseMessage(*message, *request); !status.ok()) {
        return Finish(status);
      }
      // These may copy or free a whole model.
      const bool is_heavy = std::ranges::any_of(request->notes(), [](const v1::Note& note) {
        return note.has_create() || note.has_forget() || note.has_chore();
      });
      Run([this, request] { Deliver(*request); }, is_heavy ? SIZE_MAX : 0);
    });
  }

  void Deliver(const v1::LinkRequest& request) {
    if (!is_open()) return;
    v1::LinkResponse response;
    if (const absl::Status status = host().links->Receive(request, response); !status.ok())
      return Finish(status);
    Write(wire::MakeFrame(response), [this] { ReadNext(); });
  }

  void OnClosed() override {}
};

}  // namespace

std::shared_ptr<Session> NewLinkSession(Host& host, Sessions& sessions) {
  return std::make_shared<LinkSession>(host, sessions);
}

}  // namespace gradpool::server
