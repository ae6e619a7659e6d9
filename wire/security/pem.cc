#include "wire/security/pem.h"

#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/ssl.h>

#include <vector>

#include "absl/cleanup/cleanup.h"
#include "base/status.h"

namespace gradpool::wire {
namespace {

using Certificates = std::vector<std::shared_ptr<X509>>;

std::shared_ptr<BIO> Reader(const std::string& text) {
  return {BIO_new_mem_buf(text.data(), static_cast<int>(text.size())), BIO_free};
}

// OpenSSL would otherwise ask on the terminal.
int NoPassphrase(char* /*buffer*/, int /*size*/, int /*writing*/, void* /*data*/) { return -1; }

absl::Status Refused(const char* what) {
  const char* reason = ERR_reason_error_string(ERR_peek_last_error());
  return InvalidArgument("OpenSSL refuses %s: %s", what, reason != nullptr ? reason : "no reason");
}

absl::StatusOr<Certificates> ParseCertificates(const std::string& text) {
  Certificates certificates;
  const auto reader = Reader(text);
  while (X509* next = PEM_read_bio_X509(reader.get(), nullptr, NoPassphrase, nullptr)) {
    certificates.emplace_back(next, X509_free);
  }
  if (ERR_GET_REASON(ERR_peek_last_error()) != PEM_R_NO_START_LINE) {
    return InvalidArgument("a certificate is damaged or cut short");
  }
  if (certificates.empty()) return InvalidArgument("there is no certificate in PEM format");
  return certificates;
}

absl::Status Show(const Pems& pems, SSL_CTX* context) {
  GP_ASSIGN_OR_RETURN(const Certificates chain, ParseCertificates(pems.cert));
  const std::shared_ptr<EVP_PKEY> key(
      PEM_read_bio_PrivateKey(Reader(pems.key).get(), nullptr, NoPassphrase, nullptr),
      EVP_PKEY_free);
  if (key == nullptr) {
    return InvalidArgument("there is no private key in PEM format, or it has a passphrase");
  }
  if (X509_check_private_key(chain[0].get(), key.get()) != 1) {
    return InvalidArgument("the key does not match the certificate");
  }
  if (SSL_CTX_use_certificate(context, chain[0].get()) != 1) return Refused("the certificate");
  if (SSL_CTX_use_PrivateKey(context, key.get()) != 1) return Refused("the key");
  for (size_t i = 1; i < chain.size(); ++i) {
    if (SSL_CTX_add1_chain_cert(context, chain[i].get()) != 1) return Refused("the chain");
  }
  return absl::OkStatus();
}

absl::Status Trust(const std::string& ca, SSL_CTX* context) {
  GP_ASSIGN_OR_RETURN(const Certificates authorities, ParseCertificates(ca));
  for (const auto& authority : authorities) {
    X509_STORE_add_cert(SSL_CTX_get_cert_store(context), authority.get());
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<TlsContext> LoadPems(const Pems& pems) {
  // gRPC may run on this thread next, and would take what is left in the queue for its own error.
  const absl::Cleanup clear_errors = ERR_clear_error;
  TlsContext context(SSL_CTX_new(TLS_client_method()), SSL_CTX_free);
  if (context == nullptr) return Refused("to start");
  if (!pems.cert.empty()) GP_RETURN_IF_ERROR(Show(pems, context.get()));
  if (!pems.ca.empty()) GP_RETURN_IF_ERROR(Trust(pems.ca, context.get()));
  return context;
}

}  // namespace gradpool::wire
