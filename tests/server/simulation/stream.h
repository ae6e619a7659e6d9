#pragma once

#include <memory>
#include <optional>

#include "server/calls/call.h"

namespace gradpool::simulation {

// One part of one attempt, as its Exchange stream would carry it.
class Stream final : public server::Caller {
 public:
  using Answer = absl::StatusOr<std::shared_ptr<server::Reply>>;

  Stream(Executor& executor, std::shared_ptr<std::byte> payload, bool is_eager)
      : strand_(std::make_shared<Strand>(executor)),
        payload_(std::move(payload)),
        is_eager_(is_eager) {}

  // Has the call's part reach the daemon. If `eagerly`, the payload comes with the header.
  static std::shared_ptr<Stream> Open(server::Daemon& daemon, const CallId& id,
                                      v1::AnyRequest request, const wire::PayloadWriter& payload,
                                      bool eagerly);
  // Does nothing unless the server is waiting for it.
  void SendPayload();
  void Cut();

  bool has_room() const { return has_room_; }
  bool is_whole() const { return payload_ == nullptr; }
  bool is_cut() const { return is_cut_; }
  const std::optional<Answer>& answer() const { return answer_; }

 private:
  void Post(std::function<void()> task, size_t bytes) override {
    strand_->Run(std::move(task), bytes);
  }
  void ReceivePayload() override;
  void SendNotice(const std::string& /*text*/) override {}
  void Send(Answer reply) override;

  const std::shared_ptr<Strand> strand_;
  std::shared_ptr<std::byte> payload_;
  const bool is_eager_;
  server::CallPtr call_;
  bool has_room_ = false;
  bool is_cut_ = false;
  std::optional<Answer> answer_;
};

}  // namespace gradpool::simulation
