// TLS and tokens, as an operator and gradpool's own client meet them.
#include <unistd.h>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "tests/client/helpers.h"
#include "tests/server/keys.h"

namespace gradpool::test {
namespace {

using testing::Not;

class AuthTest : public testing::Test {
 protected:
  // `adjust` may change each shard's options.
  std::vector<Server> StartShards(ServerOptions options, int count,
                                  const std::function<void(ServerOptions&)>& adjust = {}) const {
    std::vector<Server> servers;
    if (count > 1) options.shards = ports_.addresses();
    for (; options.shard < count; ++options.shard) {
      ServerOptions own = options;
      own.listen = ports_.addresses()[own.shard];
      if (adjust) adjust(own);
      servers.push_back(Must(Server::Start(own)));
    }
    return servers;
  }

  const std::string& address() const { return ports_.addresses()[0]; }

  // Takes a step with a variable that is large enough to be split and sent in chunks.
  void ExpectToTrain(const ClientOptions& options) const {
    const Model model =
        Must(Must(Connect(address(), options)).OpenModel("m", VectorModel(kChunkedSize)));
    const StepResult next = Must(model.Step({{"w", Filled(kChunkedSize, 2)}}, 0));
    EXPECT_TRUE(IsAll(next.variables.at("w"), -2));
  }

  void Copy(const std::string& from, const std::string& to) const {
    keys_.Write(to, ReadFile(keys_ / from));
  }

  const Keys keys_;
  const Ports ports_{3};
};

TEST_F(AuthTest, OptionsThatWouldNotProtectAreRefusedAtStart) {
  const std::string cert = keys_ / "server.crt";
  const std::string key = keys_ / "server.key";
  const std::string token = keys_ / "token";
  keys_.Write("empty", "\xEF\xBB\xBF \r\n");
  keys_.Write("lines", absl::StrCat(kToken, "\n", kToken));
  keys_.Write("same", absl::StrCat(kToken, "\n"));
  keys_.Write("cut", ReadFile(cert) + ReadFile(cert).substr(0, 200));
  keys_.OpenSsl("pkey -in server.key -aes128 -passout pass:word -out locked.key");
  const struct {
    ServerOptions options;
    std::string message;
  } kCases[] = {
      {{.listen = "0.0.0.0:0"}, "--insecure"},
      {{.listen = "0.0.0.0:0", .token_file = token}, "needs TLS"},
      {{.listen = "0.0.0.0:0", .tls_cert = cert, .tls_key = key},
       "--token-file or --tls-client-ca"},
      {{.shards = {"127.0.0.1:1", "0.0.0.0:1"}, .token_file = token}, "in plain text"},
      {{.tls_cert = cert}, "--tls-cert needs --tls-key"},
      {{.tls_key = key}, "--tls-key needs --tls-cert"},
      {{.tls_client_ca = cert}, "--tls-client-ca needs"},
      {{.tls_ca = cert}, "--tls-ca needs"},
      {{.insecure = true, .read_token_file = token}, "needs --token-file"},
      {{.token_file = keys_ / "s3cret"}, "No such file"},
      {{.token_file = "/s3cret/s3cret"}, "cannot read a token file: No such file"},
      {{.token_file = token, .read_token_file = "s3cret"}, "--read-token-file: cannot read"},
      {{.token_file = "s3cret"}, "Its name is not shown"},
      {{.token_file = keys_ / "empty"}, "is empty"},
      {{.token_file = keys_ / "lines"}, "one word"},
      {{.token_file = token, .read_token_file = keys_ / "same"}, "the same token"},
      {{.tls_cert = cert, .tls_key = keys_ / "ca.key"}, "does not match"},
      {{.tls_cert = key, .tls_key = cert}, "no certificate"},
      {{.tls_cert = keys_ / "empty", .tls_key = key}, "no certificate"},
      {{.tls_cert = keys_ / "cut", .tls_key = key}, "cut short"},
      {{.tls_cert = cert, .tls_key = keys_ / "locked.key"}, "passphrase"},
      {{.tls_cert = cert, .tls_key = ReadFile(key)}, "where the path of a file belongs"},
      {{.tls_cert = cert, .tls_key = key, .tls_client_ca = token}, "no certificate"},
      {{.tls_cert = cert, .tls_key = key, .tls_client_ca = keys_ / "empty"}, "no certificate"},
  };
  for (const auto& c : kCases) {
    const std::string message(Server::Start(c.options).status().message());
    EXPECT_THAT(message, HasSubstr(c.message));
    EXPECT_THAT(message,
                Not(testing::AnyOf(HasSubstr(kToken), HasSubstr("PRIVATE"), HasSubstr("s3cret"))));
  }
}

TEST_F(AuthTest, ThreeShardsTrainOverTlsWithAToken) {
  const auto servers = StartShards(keys_.ForServer(), 3);
  ExpectToTrain(keys_.ForClient());
}

TEST_F(AuthTest, ThreeShardsTrainWithClientCertificatesAlone) {
  ServerOptions options = keys_.ForServer();
  options.token_file = options.read_token_file = "";
  options.tls_client_ca = keys_ / "ca.crt";
  const auto servers = StartShards(options, 3);
  keys_.Issue("worker");
  ExpectToTrain(keys_.ForClient("", "worker"));
}

TEST_F(AuthTest, AShardWithAnotherTokenOrAForeignCertificateIsNamed) {
  keys_.Write("other", "other");
  keys_.MakeAuthority("foreign");
  const std::string shard = "shard 2 at " + ports_.addresses()[2];
  for (const bool by_token : {true, false}) {
    const std::string cause = by_token ? "the token is wrong" : "its certificate is not trusted";
    const auto servers = StartShards(keys_.ForServer(), 3, [&](ServerOptions& options) {
      if (options.shard != 2) return;
      if (by_token) options.token_file = keys_ / "other";
      if (!by_token)
        options = {.listen = options.listen,
                   .shards = options.shards,
                   .shard = 2,
                   .tls_cert = keys_ / "foreign.crt",
                   .tls_key = keys_ / "foreign.key"};
    });
    ClientOptions options = keys_.ForClient();
    EXPECT_TRUE(Fails(Connect(address(), options), kUnauthenticated, {shard, cause}));

    // Shard 0 cannot reach it either, and says so.
    options.require_all_shards = false;
    const Client monitor = Must(Connect(address(), options));
    WaitUntil("shard 0 names the cause", [&] {
      return std::ranges::any_of(Must(monitor.Info()).warnings, [&](const std::string& warning) {
        return Fails(absl::UnknownError(warning), kUnknown, {shard, cause});
      });
    });
  }
}

TEST_F(AuthTest, AnEvaluatorReadsWithTheReadOnlyTokenAndChangesNothing) {
  for (const int shards : {1, 3}) {
    const auto servers = StartShards(keys_.ForServer(), shards);
    ModelSpec spec = TableModel(1);
    spec.variables = {{"w", Tensor::Scalar(0.F)}};
    const Model trained = Must(Must(Connect(address(), keys_.ForClient())).OpenModel("m", spec));
    Must(trained.Step({{"w", Tensor::Scalar(1.F)}, {"t", Rows({4}, {3})}}, 0));

    ClientOptions options = keys_.ForClient(kReadToken);
    options.on_warning = [](const std::string& text) { ADD_FAILURE() << text; };
    const Client client = Must(Connect(address(), options));
    const Model model = Must(client.JoinModel("m"));
    EXPECT_TRUE(Fails(model.Push(ScalarGradient(1), 1), kPermissionDenied, {"read-only", "Push"}));
    EXPECT_TRUE(Fails(model.Lookup({{"t", Ids({5})}}), kPermissionDenied, {"create"}));
    EXPECT_TRUE(Fails(client.OpenModel("large", VectorModel(kChunkedSize)), kPermissionDenied));

    EXPECT_EQ(W(model), -1);
    EXPECT_THAT(
        Must(model.Lookup({{"t", Ids({4, 5})}}, {.create = false})).rows.at("t").ToDoubles(),
        ElementsAre(-3, 0));
    EXPECT_EQ(Must(model.StateDict()).step, 1);
    EXPECT_EQ(Must(model.Info()).table_rows.at("t"), 1);
    EXPECT_EQ(Must(model.Info()).workers.size(), 1);
    EXPECT_EQ(Must(client.Info()).models.size(), 1);
  }
}

TEST_F(AuthTest, WaitingReadersCannotShutAWorkerOut) {
  ServerOptions options = keys_.ForServer();
  options.max_waiters = 1;
  const auto servers = StartShards(options, 1);
  const Model model =
      Must(Must(Connect(address(), keys_.ForClient())).OpenModel("m", ScalarModel({.quorum = 1})));
  const Model reader = Must(Must(Connect(address(), keys_.ForClient(kReadToken))).JoinModel("m"));
  auto waiting = reader.PullAsync({.min_step = 1});
  AwaitWaiters(model, 1);

  EXPECT_TRUE(Fails(reader.Pull({.min_step = 1}), kResourceExhausted, {"--max-waiters"}));
  EXPECT_TRUE(Must(model.Step(ScalarGradient(1), 0)).accepted);

  EXPECT_EQ(W(Must(waiting.get())), -1);
}

// A client that waited out its timeout would fail with Unavailable.
TEST_F(AuthTest, TheClientNamesWhatIsWrong) {
  keys_.MakeAuthority("foreign");
  keys_.Issue("unknown", "foreign");
  keys_.Issue("misnamed", "ca", "DNS:elsewhere.test");
  keys_.OpenSsl("req -new -key server.key -subj /CN=127.0.0.1 -out request");
  keys_.OpenSsl("x509 -req -in request -CA ca.crt -CAkey ca.key -days 0 -out expired.crt");
  Copy("server.key", "expired.key");
  ServerOptions mutual = keys_.ForServer();
  mutual.tls_client_ca = keys_ / "ca.crt";
  const struct {
    ServerOptions server;
    ClientOptions client;
    const char* cause;
  } kCases[] = {
      {keys_.ForServer(), keys_.ForClient(""), "a token is needed, and none was sent"},
      {keys_.ForServer(), keys_.ForClient("mistaken"), "the token is wrong"},
      {keys_.ForServer("unknown"), keys_.ForClient(), "its certificate is not trusted"},
      {keys_.ForServer("expired"), keys_.ForClient(), "certificate has expired"},
      {keys_.ForServer("misnamed"), keys_.ForClient(),
       R"(is not for "127.0.0.1"; the names in it are "elsewhere.test")"},
      {keys_.ForServer("misnamed"), {.ca_file = keys_ / "misnamed.crt"}, "is not for"},
      {mutual, keys_.ForClient(), "a client certificate is needed"},
      {mutual, keys_.ForClient(kToken, "unknown"), "it refuses this end's certificate"},
      {keys_.ForServer(), {.token = kToken}, "it uses TLS, but this end does not"},
      {{}, keys_.ForClient(), "it does not use TLS, but this end does"},
  };
  for (const auto& c : kCases) {
    const Server server = Must(Server::Start(c.server));
    const absl::Status status = Connect(server.address(), c.client).status();
    EXPECT_TRUE(Fails(status, kUnauthenticated, {server.address(), c.cause}));
    EXPECT_THAT(status.ToString(), Not(testing::AnyOf(HasSubstr(kToken), HasSubstr("mistaken"))));
  }
}

TEST_F(AuthTest, TheClientRefusesOptionsOfNoUse) {
  const std::string cert = keys_ / "server.crt";
  const std::string key = keys_ / "server.key";
  const std::pair<ClientOptions, const char*> kCases[] = {
      {{.token = "two words"}, "one word"},
      {{.token = "caf\xC3\xA9"}, "ASCII"},
      {{.token = "\n"}, "the token is empty"},
      {{.ca_file = key}, "no certificate"},
      {{.ca_file = cert, .cert_file = cert}, "both a cert file and a key file"},
      {{.cert_file = cert, .key_file = key}, "needs TLS"},
      {{.ca_file = cert, .cert_file = cert, .key_file = keys_ / "ca.key"}, "does not match"},
  };
  for (const auto& [options, message] : kCases) {
    EXPECT_THAT(Connect(address(), options).status().ToString(), HasSubstr(message));
  }
}

TEST_F(AuthTest, ARestartUnderTlsIsWaitedOut) {
  ServerOptions options = keys_.ForServer();
  options.tls_client_ca = keys_ / "ca.crt";
  auto servers = StartShards(options, 1);
  const Client client = Must(Connect(address(), keys_.ForClient(kToken, "server")));
  servers.clear();
  EXPECT_TRUE(Fails(client.Info({.timeout = absl::Milliseconds(300)}), kUnavailable));
  auto waiting = std::async(std::launch::async, [&] { return client.Info().status(); });
  servers = StartShards(options, 1);
  Must(waiting.get());
}

TEST_F(AuthTest, ATokenInPlainTextIsWarnedOfUnlessOnLoopback) {
  const auto servers = StartShards({.token_file = keys_ / "token"}, 1);
  std::vector<std::string> warnings;
  const ClientOptions options = {
      .on_warning = [&](const std::string& text) { warnings.push_back(text); }, .token = kToken};
  Must(Connect(address(), options));
  EXPECT_THAT(warnings, ElementsAre());
  // This reaches the same server, though nothing in its text says so.
  Must(Connect("0.0.0.0" + address().substr(address().find(':')), options));
  EXPECT_THAT(warnings, ElementsAre(HasSubstr("in plain text")));
}

TEST_F(AuthTest, FilesReadTheSameWithAByteOrderMarkOrCrLf) {
  for (const char* name : {"token", "server.crt", "server.key", "ca.crt"}) {
    std::string text = "\xEF\xBB\xBF";
    for (const char c : ReadFile(keys_ / name) + "\n")
      text += c == '\n' ? "\r\n" : std::string(1, c);
    keys_.Write(name, text);
  }
  const auto servers = StartShards(keys_.ForServer(), 1);
  Must(Connect(address(), keys_.ForClient()));
}

TEST_F(AuthTest, ATokenMayComeFromAPipeWhileTheOtherIsReplaced) {
  int ends[2] = {};
  ASSERT_EQ(pipe(ends), 0);
  ASSERT_EQ(write(ends[1], kToken, sizeof kToken - 1), sizeof kToken - 1);
  close(ends[1]);
  const auto servers = StartShards(
      {.token_file = absl::StrCat("/dev/fd/", ends[0]), .read_token_file = keys_ / "read-token"},
      1);
  close(ends[0]);
  Must(Connect(address(), {.token = kToken}));

  keys_.Write("read-token", "next");
  WaitUntil("the new token works", [&] { return Connect(address(), {.token = "next"}).ok(); });
  Must(Connect(address(), {.token = kToken}));
}

TEST_F(AuthTest, EachTokenIsReplacedWhileTheOthersFileIsUnusable) {
  const auto servers = StartShards(keys_.ForServer(), 1);
  const auto works = [&](const char* token) {
    return Connect(address(), keys_.ForClient(token)).ok();
  };

  keys_.Write("read-token", "");
  keys_.Write("token", "next-full");
  WaitUntil("the new full token works", [&] { return works("next-full"); });
  EXPECT_FALSE(works(kToken));
  EXPECT_TRUE(works(kReadToken));

  keys_.Write("token", "");
  keys_.Write("read-token", "next-read");
  WaitUntil("the new read token works", [&] { return works("next-read"); });
  EXPECT_FALSE(works(kReadToken));
  EXPECT_TRUE(works("next-full"));
}

TEST_F(AuthTest, ACertificateInTheKeysFileIsNotTheOneThatIsShown) {
  keys_.OpenSsl("req -x509 -key server.key -days 2 -subj /CN=older -out older.crt");
  const std::string older = ReadFile(keys_ / "older.crt");
  keys_.Write("server.key", older + ReadFile(keys_ / "server.key") + older);
  const auto servers = StartShards(keys_.ForServer(), 1);
  ExpectToTrain(keys_.ForClient());
}

TEST_F(AuthTest, CertificatesAndTokensAreReplacedWithoutARestart) {
  keys_.MakeAuthority("next-ca");
  keys_.Issue("next", "next-ca");
  Copy("ca.crt", "client-ca.crt");
  Copy("server.crt", "worker.crt");
  Copy("server.key", "worker.key");
  ServerOptions options = keys_.ForServer();
  options.tls_client_ca = keys_ / "client-ca.crt";
  auto servers = StartShards(options, 1);
  setenv("GRADPOOL_TOKEN_FILE", (keys_ / "token").c_str(), 1);
  const absl::Cleanup unset = [] { unsetenv("GRADPOOL_TOKEN_FILE"); };
  const Client early = Must(Connect(address(), keys_.ForClient("", "worker")));

  // Each new token that works shows that the server has looked at all its files once more.
  Copy("next.crt", "server.crt");
  for (const std::string token : {"second", "third", "fourth"}) {
    keys_.Write("token", token);
    WaitUntil("the new token works", [&] {
      const absl::Status status = Connect(address(), keys_.ForClient(token, "worker")).status();
      if (!status.ok())
        Must(Fails(status, kUnauthenticated, {"token"}) ? absl::OkStatus() : status);
      return status.ok();
    });
  }
  EXPECT_TRUE(Fails(Connect(address(), keys_.ForClient(kToken, "worker")), kUnauthenticated));

  Copy("next.key", "server.key");
  Copy("next-ca.crt", "client-ca.crt");
  ClientOptions late = keys_.ForClient("", "next");
  late.ca_file = keys_ / "next-ca.crt";
  WaitUntil("the new certificates work", [&] { return Connect(address(), late).ok(); });
  EXPECT_TRUE(Fails(Connect(address(), keys_.ForClient("", "worker")), kUnauthenticated));
  Must(early.Info());

  // A client follows its files too, which shows when it next connects.
  Copy("next-ca.crt", "ca.crt");
  Copy("next.crt", "worker.crt");
  Copy("next.key", "worker.key");
  servers.clear();
  servers = StartShards(options, 1);
  Must(early.Info());
}

}  // namespace
}  // namespace gradpool::test
