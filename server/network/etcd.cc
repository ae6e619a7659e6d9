#include "server/network/etcd.h"

#include <grpcpp/channel.h>
#include <grpcpp/client_context.h>
#include <grpcpp/completion_queue.h>
#include <grpcpp/generic/generic_stub.h>

#include <nlohmann/json.hpp>
#include <thread>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "base/system/text_file.h"
#include "base/text/log.h"
#include "base/text/text.h"
#include "gradpool/v1/etcd.pb.h"
#include "wire/frames/frame.h"
#include "wire/network/channel.h"
#include "wire/security/credentials.h"

namespace gradpool::failover {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Contact, id, address)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Seats, primary, standby, term, checkpoint)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(View::Present, contact, shard)

}  // namespace gradpool::failover

namespace gradpool::server {
namespace {

constexpr int kEtcdPort = 2379;
constexpr int64_t kLeaseSeconds = 5;
// The daemon counts its lease as over this much before etcd can, in case their clocks' rates
// differ.
constexpr absl::Duration kLeaseMargin = absl::Milliseconds(500);
constexpr absl::Duration kRenewEvery = absl::Seconds(1);
constexpr absl::Duration kReadEvery = absl::Milliseconds(500);
constexpr absl::Duration kLongestRequest = absl::Milliseconds(1500);
constexpr absl::Duration kAskAgainAfter = absl::Milliseconds(100);
// An election of etcd's own takes a second or two, and is no news.
constexpr absl::Duration kReportFailureAfter = absl::Seconds(3);
constexpr int kCompareModRevision = 2;

class EtcdClient final : public Etcd {
 public:
  EtcdClient(const ServerOptions& options, std::shared_ptr<wire::Credentials> credentials)
      : options_(options),
        prefix_("/gradpool/" + options.cluster + "/"),
        credentials_(std::move(credentials)),
        channels_(options.etcd.size()) {}

  ~EtcdClient() override {
    Change([this] {
      mu_.AssertHeld();
      is_stopping_ = true;
    });
    if (thread_.joinable()) thread_.join();
  }

  void Start(failover::Contact self, std::function<void(failover::View)> on_view) override {
    self_ = std::move(self);
    on_view_ = std::move(on_view);
    thread_ = std::thread([this] { Run(); });
  }

  void Refresh() override {
    Change([this] {
      mu_.AssertHeld();
      next_read_ = absl::InfinitePast();
    });
  }

  void Propose(failover::Seats seats, std::vector<uint64_t> absent) override {
    v1::EtcdTransaction proposal;
    const auto require = [&](const std::string& key, int64_t revision) {
      v1::EtcdCompare& compare = *proposal.add_compare();
      compare.set_target(kCompareModRevision);
      compare.set_key(key);
      compare.set_mod_revision(revision);
    };
    require(ShardKey(), seats.revision);
    for (const uint64_t id : absent) require(DaemonKey(id), 0);
    v1::EtcdPut& put = *proposal.add_success()->mutable_put();
    put.set_key(ShardKey());
    put.set_value(nlohmann::json(seats).dump());
    Change([&] {
      mu_.AssertHeld();
      proposal_ = std::move(proposal);
    });
  }

  absl::Status status() const override {
    MutexLock lock(mu_);
    return status_;
  }

 private:
  std::string ShardKey() const { return absl::StrCat(prefix_, "shards/", options_.shard); }
  std::string DaemonKey(uint64_t id) const { return absl::StrCat(prefix_, "daemons/", id); }

  void Change(absl::FunctionRef<void()> change) {
    MutexLock lock(mu_);
    change();
    changed_.NotifyAll();
  }

  void Run() {
    while (std::optional<v1::EtcdTransaction> transaction = Next()) {
      const absl::Status status = Talk(*std::move(transaction));
      Record(status);
      if (status.ok()) {
        // etcd takes the pings of an idle connection for abuse.
        for (size_t other = 0; other < channels_.size(); ++other) {
          if (other != current_) channels_[other] = nullptr;
        }
        continue;
      }
      token_.clear();
      current_ = (current_ + 1) % channels_.size();
      absl::SleepFor(kAskAgainAfter);
      Refresh();
    }
    v1::EtcdLeaseId revoked;
    revoked.set_id(lease_);
    if (v1::EtcdLease unused; lease_ != 0 && status().ok())
      Call("Lease/LeaseRevoke", revoked, unused).IgnoreError();
  }

  // The proposal, or an empty one if it is only time to read. No value once it is stopping.
  std::optional<v1::EtcdTransaction> Next() {
    MutexLock lock(mu_);
    while (!is_stopping_ && !proposal_ && MonotonicNow() < next_read_)
      changed_.WaitFor(mu_, next_read_ - MonotonicNow());
    if (is_stopping_) return std::nullopt;
    next_read_ = MonotonicNow() + kReadEvery;
    return std::exchange(proposal_, std::nullopt).value_or(v1::EtcdTransaction());
  }

  absl::Status Talk(v1::EtcdTransaction transaction) {
    if (token_.empty() && !options_.etcd_user.empty()) GP_RETURN_IF_ERROR(LogIn());
    if (MonotonicNow() >= next_renewal_) GP_RETURN_IF_ERROR(RenewLease());
    v1::EtcdRange all;
    all.set_key(prefix_);
    all.set_range_end(prefix_.substr(0, prefix_.size() - 1) + static_cast<char>('/' + 1));
    *transaction.add_success()->mutable_range() = all;
    *transaction.add_failure()->mutable_range() = all;
    v1::EtcdTransacted answer;
    GP_RETURN_IF_ERROR(Call("KV/Txn", transaction, answer));
    if (answer.results().empty()) return absl::InternalError("its answer has no result");
    GP_ASSIGN_OR_RETURN(failover::View view, Read(answer.results().rbegin()->ranged()));
    if (std::ranges::count(view.present, self_, &failover::View::Present::contact) > 0) {
      view.lease_ends = lease_ends_;
    } else {
      lease_ = 0;
      next_renewal_ = absl::InfinitePast();
    }
    on_view_(std::move(view));
    return absl::OkStatus();
  }

  absl::Status LogIn() {
    v1::EtcdLogin login;
    login.set_name(options_.etcd_user);
    GP_ASSIGN_OR_RETURN(*login.mutable_password(), ReadTextFile(options_.etcd_password_file));
    v1::EtcdToken answer;
    GP_RETURN_IF_ERROR(Call("Auth/Authenticate", login, answer));
    token_ = answer.token();
    return absl::OkStatus();
  }

  absl::Status RenewLease() {
    const absl::Time sent = MonotonicNow();
    v1::EtcdLease lease;
    if (lease_ != 0) {
      v1::EtcdLeaseId renewed;
      renewed.set_id(lease_);
      GP_RETURN_IF_ERROR(Call("Lease/LeaseKeepAlive", renewed, lease));
    }
    if (lease.seconds() <= 0) {
      v1::EtcdGrant grant;
      grant.set_seconds(kLeaseSeconds);
      GP_RETURN_IF_ERROR(Call("Lease/LeaseGrant", grant, lease));
      v1::EtcdTransaction enrolment;
      v1::EtcdPut& put = *enrolment.add_success()->mutable_put();
      put.set_key(DaemonKey(self_.id));
      put.set_value(nlohmann::json(failover::View::Present{self_, options_.shard}).dump());
      put.set_lease(lease.id());
      v1::EtcdTransacted unused;
      GP_RETURN_IF_ERROR(Call("KV/Txn", enrolment, unused));
      lease_ = lease.id();
    }
    lease_ends_ = sent + absl::Seconds(lease.seconds()) - kLeaseMargin;
    next_renewal_ = sent + kRenewEvery;
    return absl::OkStatus();
  }

  absl::StatusOr<failover::View> Read(const v1::EtcdRanged& ranged) const {
    failover::View view;
    std::multimap<int64_t, failover::View::Present> present;
    for (const v1::EtcdKeyValue& one : ranged.kvs()) {
      absl::string_view name = absl::StripPrefix(one.key(), prefix_);
      try {
        if (int shard = 0;
            absl::ConsumePrefix(&name, "shards/") && absl::SimpleAtoi(name, &shard)) {
          nlohmann::json::parse(one.value()).get_to(view.shards[shard]);
          view.shards[shard].revision = one.mod_revision();
        } else if (absl::StartsWith(name, "daemons/")) {
          present.emplace(one.create_revision(),
                          nlohmann::json::parse(one.value()).get<failover::View::Present>());
        }
      } catch (const nlohmann::json::exception&) {
        return FailedPrecondition("its key %s is not as gradpool writes it", Quote(one.key()));
      }
    }
    for (auto& [revision, one] : present) view.present.push_back(std::move(one));
    return view;
  }

  absl::Status Call(const std::string& method, const google::protobuf::MessageLite& request,
                    google::protobuf::MessageLite& response) {
    grpc::ClientContext context;
    context.set_deadline(absl::ToChronoTime(absl::Now() + kLongestRequest));
    if (!token_.empty()) context.AddMetadata("token", token_);
    // A member that is cut off from the others then fails at once, and the next is tried.
    context.AddMetadata("hasleader", "true");
    if (channels_[current_] == nullptr)
      channels_[current_] = wire::Dial(*ParseEtcdAddress(options_.etcd[current_]), credentials_);
    wire::Channel& channel = *channels_[current_];
    grpc::CompletionQueue queue;
    const auto call = grpc::GenericStub(channel.Prepare(context))
                          .PrepareUnaryCall(&context, "/etcdserverpb." + method,
                                            wire::MakeFrame(request), &queue);
    grpc::ByteBuffer answer;
    grpc::Status status;
    call->StartCall();
    call->Finish(&answer, &status, &status);
    void* tag = nullptr;
    bool ok = false;
    queue.Next(&tag, &ok);
    if (status.ok()) return wire::ParseMessage(answer, response);
    // An ill-formed name or password is the only argument that can be wrong.
    if (status.error_code() == grpc::INVALID_ARGUMENT)
      return absl::UnauthenticatedError(status.error_message());
    return channel.Explain(wire::FromGrpc(status));
  }

  void Record(const absl::Status& status) {
    failing_since_ =
        status.ok() ? absl::InfiniteFuture() : std::min(failing_since_, MonotonicNow());
    const bool is_refused = absl::IsUnauthenticated(status) || absl::IsPermissionDenied(status);
    const bool is_news = MonotonicNow() - failing_since_ >= kReportFailureAfter ||
                         (is_refused && lease_ends_ == absl::InfinitePast());
    if (!status.ok() && !is_news) return;
    const absl::Status told = WithContext(
        status,
        absl::StrFormat("etcd at %s %s", ParseEtcdAddress(options_.etcd[current_])->ToString(),
                        is_refused ? "refuses this daemon" : "does not answer"));
    MutexLock lock(mu_);
    if (std::exchange(status_, told).ok() == told.ok()) return;
    told.ok() ? Log(LogLevel::kWarning, "etcd answers again")
              : Log(LogLevel::kError, std::string(told.message()));
  }

  const ServerOptions options_;
  const std::string prefix_;
  const std::shared_ptr<wire::Credentials> credentials_;
  failover::Contact self_;
  std::function<void(failover::View)> on_view_;

  // These belong to the thread.
  std::vector<std::shared_ptr<wire::Channel>> channels_;  // By member, and null until it is tried.
  size_t current_ = 0;
  std::string token_;
  int64_t lease_ = 0;
  absl::Time lease_ends_ = absl::InfinitePast();
  absl::Time next_renewal_ = absl::InfinitePast();
  absl::Time failing_since_ = absl::InfiniteFuture();

  mutable Mutex mu_;
  CondVar changed_;
  std::optional<v1::EtcdTransaction> proposal_ ABSL_GUARDED_BY(mu_);
  absl::Time next_read_ ABSL_GUARDED_BY(mu_) = absl::InfinitePast();
  absl::Status status_ ABSL_GUARDED_BY(mu_);
  bool is_stopping_ ABSL_GUARDED_BY(mu_) = false;
  std::thread thread_;
};

}  // namespace

absl::StatusOr<wire::Address> ParseEtcdAddress(const std::string& text) {
  const std::string bare(
      absl::StripSuffix(absl::StripPrefix(absl::StripPrefix(text, "http://"), "https://"), "/"));
  return wire::Address::Parse(bare, kEtcdPort);
}

absl::StatusOr<std::unique_ptr<Etcd>> Etcd::Open(const ServerOptions& options) {
  GP_ASSIGN_OR_RETURN(const auto credentials,
                      wire::Credentials::Open({.cert_file = options.etcd_cert,
                                               .key_file = options.etcd_key,
                                               .ca_file = options.etcd_ca}));
  if (!options.etcd_user.empty())
    GP_RETURN_IF_ERROR(ReadTextFile(options.etcd_password_file).status());
  return std::make_unique<EtcdClient>(options, credentials);
}

}  // namespace gradpool::server
