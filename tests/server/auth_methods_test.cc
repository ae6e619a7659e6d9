// What each method says to each credential, as a client in any language sees it.
#include <google/protobuf/descriptor.h>
#include <google/protobuf/text_format.h>

#include <deque>
#include <map>

#include "absl/strings/str_cat.h"
#include "gradpool/v1/cluster.pb.h"
#include "tests/client/helpers.h"
#include "tests/server/keys.h"
#include "tests/server/raw_stream.h"

namespace gradpool::test {
namespace {

namespace pb = google::protobuf;
using testing::Not;

constexpr char kCheck[] = "/grpc.health.v1.Health/Check";
constexpr char kWatch[] = "/grpc.health.v1.Health/Watch";
constexpr char kServing[] = "\x08\x01";
constexpr const char* kReflection[] = {
    "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo",
    "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"};

// Whether the read-only token may call a method with an empty request.
const std::map<std::string, bool> kMayRead = {
    {"Exchange", true},        {"Presence", true},      {"DescribeAccumulator", true},
    {"OpenModel", true},       {"Pull", true},          {"ExportRows", true},
    {"GetState", true},        {"DescribeModel", true}, {"DescribeServer", true},
    {"ListCheckpoints", true}, {"Notes", false},        {"OpenAccumulator", false},
    {"Apply", false},          {"Take", false},         {"SetGlobalStep", false},
    {"Push", false},           {"Step", false},         {"Leave", false},
    {"Report", false},         {"Deposit", false},      {"Lookup", false},
    {"ImportRows", false},     {"Claim", false},        {"ClaimPart", false},
    {"Task", false},           {"TakeBatches", false},  {"Edit", false},
    {"Reconfigure", false},    {"TakeGradient", false}, {"SetHyperparameters", false},
    {"Assign", false},         {"LoadState", false},    {"Delete", false},
    {"Checkpoint", false},     {"Restore", false},      {"Stop", false},
    {"Letters", false},        {"DeleteRows", false},   {"PrepareWarmStart", false}};

// The name and the path of every method of every service.
std::map<std::string, std::string> AllMethods() {
  std::map<std::string, std::string> methods;
  for (const pb::FileDescriptor* file :
       {v1::AnyRequest::descriptor()->file(), v1::NotesRequest::descriptor()->file()}) {
    for (int s = 0; s < file->service_count(); ++s) {
      for (int m = 0; m < file->service(s)->method_count(); ++m) {
        const std::string name(file->service(s)->method(m)->name());
        methods[name] = absl::StrCat("/", file->service(s)->full_name(), "/", name);
      }
    }
  }
  return methods;
}

v1::ExchangeRequest Frame(const std::string& request) {
  v1::ExchangeRequest frame;
  if (!pb::TextFormat::ParseFromString(request, frame.mutable_request()))
    throw std::invalid_argument(request);
  return frame;
}

absl::Status Exchange(RawStream& stream, const v1::ExchangeRequest& frame) {
  stream.Send(frame);
  const v1::Failure failure = Must(stream.Receive<v1::ExchangeResponse>()).failure();
  return {static_cast<absl::StatusCode>(failure.code()), failure.message()};
}

// How a stream ends that carries one empty message.
absl::Status Call(const std::string& address, const std::string& path, const RawIdentity& who) {
  RawStream stream(address, path, who);
  stream.SendBytes("");
  stream.StopSending();
  while (stream.ReceiveBytes()) continue;
  return stream.Finish();
}

class AuthMethodsTest : public testing::Test {
 protected:
  RawIdentity Tls(const std::string& token, const std::string& certificate = "") const {
    grpc::SslCredentialsOptions options = {ReadFile(keys_ / "ca.crt")};
    if (!certificate.empty()) {
      options.pem_private_key = ReadFile(keys_ / (certificate + ".key"));
      options.pem_cert_chain = ReadFile(keys_ / (certificate + ".crt"));
    }
    return {token.empty() ? "" : "Bearer " + token, grpc::SslCredentials(options)};
  }

  static void ExpectAllRefuse(const std::string& address, const RawIdentity& who,
                              const std::string& cause) {
    std::vector<std::string> paths(std::begin(kReflection), std::end(kReflection));
    for (const auto& [name, path] : AllMethods()) paths.push_back(path);
    for (const std::string& path : paths) {
      // Nothing is sent, so a server that read before it judged would never answer.
      RawStream stream(address, path, who);
      EXPECT_EQ(stream.ReceiveBytes(), std::nullopt) << path;
      EXPECT_TRUE(Fails(stream.Finish(), kUnauthenticated, {cause})) << path;
    }
  }

  // Tokens, and no TLS.
  ServerOptions Plain() const {
    return {.token_file = keys_ / "token", .read_token_file = keys_ / "read-token"};
  }

  const Keys keys_;
  const RawIdentity reader_ = {absl::StrCat("Bearer ", kReadToken)};
  const RawIdentity writer_ = {absl::StrCat("Bearer ", kToken)};
};

TEST_F(AuthMethodsTest, EveryMethodRefusesAMissingOrWrongToken) {
  const Server secure = Must(Server::Start(keys_.ForServer()));
  ExpectAllRefuse(secure.address(), Tls(""), "none was sent");
  ExpectAllRefuse(secure.address(), Tls("other"), "the token is wrong");

  const Server plain = Must(Server::Start(Plain()));
  const std::string token = kToken;
  for (const std::string& sent : {std::string(), token, "Basic " + token})
    ExpectAllRefuse(plain.address(), {sent}, "none was sent");
  for (const std::string& wrong : {token + "x", token.substr(0, token.size() - 1)})
    ExpectAllRefuse(plain.address(), {"Bearer " + wrong}, "the token is wrong");
  EXPECT_TRUE(Call(plain.address(), PathOf("DescribeServer"), {"bearer " + token}).ok());
}

TEST_F(AuthMethodsTest, EveryMethodRefusesAMissingOrForeignCertificate) {
  ServerOptions options = keys_.ForServer();
  options.tls_client_ca = keys_ / "ca.crt";
  const Server server = Must(Server::Start(options));
  ExpectAllRefuse(server.address(), Tls(kToken), "a client certificate is needed");
  ExpectAllRefuse(server.address(), Tls("", "server"), "a token is needed");
  keys_.MakeAuthority("foreign");
  for (const auto& [name, path] : AllMethods()) {
    EXPECT_TRUE(Fails(Call(server.address(), path, Tls(kToken, "foreign")), kUnavailable)) << name;
  }
  EXPECT_TRUE(Call(server.address(), PathOf("DescribeServer"), Tls(kToken, "server")).ok());
}

TEST_F(AuthMethodsTest, TheReadOnlyTokenIsRefusedByExactlyTheMethodsThatWriteOnEveryShard) {
  const Ports ports(2);
  std::vector<Server> servers;
  servers.push_back(Must(Server::Start(Plain())));
  ServerOptions options = Plain();
  options.shards = ports.addresses();
  for (; options.shard < 2; ++options.shard) {
    options.listen = options.shards[options.shard];
    servers.push_back(Must(Server::Start(options)));
  }
  ASSERT_EQ(AllMethods().size(), kMayRead.size());
  const auto expect = [](const std::string& method, const absl::Status& status) {
    ASSERT_TRUE(kMayRead.contains(method)) << "say whether a reader may call " << method;
    EXPECT_NE(status.code(), kUnauthenticated) << method;
    EXPECT_EQ(static_cast<bool>(Fails(status, kPermissionDenied, {"read-only"})),
              !kMayRead.at(method))
        << method << ": " << status;
  };
  for (const Server& server : servers) {
    for (const auto& [name, path] : AllMethods())
      expect(name, Call(server.address(), path, reader_));

    RawStream stream(server.address(), PathOf("Exchange"), reader_);
    const pb::Descriptor& any = *v1::AnyRequest::descriptor();
    for (int i = 0; i < any.field_count(); ++i) {
      const std::string request(any.field(i)->message_type()->name());
      expect(request.substr(0, request.rfind("Request")),
             Exchange(stream, Frame(absl::StrCat(any.field(i)->name(), " {}"))));
    }
    EXPECT_TRUE(Fails(Exchange(stream, Frame("open_model { spec {} }")), kPermissionDenied));
    EXPECT_NE(Exchange(stream, Frame("lookup { read_only: true }")).code(), kPermissionDenied);
  }
}

TEST_F(AuthMethodsTest, AReaderCannotTakeOverAWorkersLane) {
  const Server server = Must(Server::Start(Plain()));
  const Model model =
      Must(Must(Connect(server.address(), {.token = kToken})).OpenModel("m", ScalarModel()));
  for (int64_t step = 0; const uint64_t lane : {uint64_t{7}, (uint64_t{1} << 63) + 7}) {
    const std::string call = absl::StrCat("call { lane: ", lane, " } name: 'm' ");
    RawStream worker(server.address(), PathOf("Exchange"), writer_);
    worker.Send(Frame(absl::StrCat("pull { ", call, "min_step: ", step + 1, " }")));
    AwaitWaiters(model, 1);

    RawStream reader(server.address(), PathOf("Exchange"), reader_);
    Must(Exchange(reader, Frame("describe_model { " + call + "}")));

    Push(model, 1, step++);
    EXPECT_EQ(Must(worker.Receive<v1::ExchangeResponse>()).response().pull().step(), step);
  }
}

TEST_F(AuthMethodsTest, AReaderIsNeverTakenForTheWorkerThatItNames) {
  const Server server = Must(Server::Start(Plain()));
  const Client client = Must(Connect(server.address(), {.worker = "w", .token = kToken}));
  const Model model = Must(client.OpenModel("m", TableModel(1, {.lease = kNever})));
  // This one has no Presence stream of its own, which would go on renewing its lease.
  RawStream worker(server.address(), PathOf("Exchange"), writer_);
  Must(Exchange(worker, Frame("push { name: 'm' worker: 'raw' weight: 0 }")));
  ASSERT_TRUE(WorkerOf(model, "raw").holds_lease);

  for (const std::string name : {"raw", "stranger"}) {
    v1::PresenceRequest heartbeat;
    heartbeat.set_worker(name);
    heartbeat.add_models("m");
    RawStream presence(server.address(), PathOf("Presence"), reader_);
    presence.Send(heartbeat);
    EXPECT_EQ(Must(presence.Receive<v1::PresenceResponse>()).interval_seconds(), 1);
    presence.StopSending();
    Must(presence.Finish());
    RawStream reader(server.address(), PathOf("Exchange"), reader_);
    Must(Exchange(reader, Frame("pull { name: 'm' worker: '" + name + "' }")));
    Must(Exchange(reader, Frame("lookup { name: 'm' read_only: true worker: '" + name + "' }")));
  }
  EXPECT_TRUE(WorkerOf(model, "raw").holds_lease);
  EXPECT_THROW(WorkerOf(model, "stranger"), std::runtime_error);
}

TEST_F(AuthMethodsTest, ReflectionServesEitherToken) {
  const Server server = Must(Server::Start(Plain()));
  for (const char* path : kReflection) {
    for (const RawIdentity& who : {reader_, writer_}) {
      RawStream stream(server.address(), path, who);
      stream.SendBytes("\x3a\x01*");  // list_services
      EXPECT_THAT(stream.ReceiveBytes().value(), HasSubstr("gradpool.v1.ShardService"));
      stream.SendBytes("\x1a\x18gradpool/v1/tensor.proto");  // file_by_filename
      const std::string file = stream.ReceiveBytes().value();
      EXPECT_THAT(file, HasSubstr("Tensor"));
      EXPECT_THAT(file, Not(HasSubstr("OpenModelRequest")));
      stream.SendBytes("\x22\x04none");  // file_containing_symbol
      EXPECT_THAT(stream.ReceiveBytes().value(), HasSubstr("there is no \"none\""));
    }
  }
}

TEST_F(AuthMethodsTest, HealthIsOpenButReadsNothingFromAStranger) {
  ServerOptions options = keys_.ForServer();
  options.tls_client_ca = keys_ / "ca.crt";
  Server server = Must(Server::Start(options));
  RawStream silent(server.address(), kCheck, Tls(""));
  EXPECT_EQ(silent.ReceiveBytes(), kServing);
  EXPECT_TRUE(Call(server.address(), kCheck, Tls("wrong")).ok());

  std::deque<RawStream> watches;
  for (int i = 0; i < 16; ++i) {
    EXPECT_EQ(watches.emplace_back(server.address(), kWatch, Tls("")).ReceiveBytes(), kServing);
  }
  EXPECT_TRUE(Fails(Call(server.address(), kWatch, Tls("")), kResourceExhausted));
  RawStream known(server.address(), kWatch, Tls(kToken, "server"));
  known.SendBytes("");
  EXPECT_EQ(known.ReceiveBytes(), kServing);
  server.Close();
  EXPECT_EQ(watches.front().ReceiveBytes(), "\x08\x02");
}

}  // namespace
}  // namespace gradpool::test
