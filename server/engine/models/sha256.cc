#include "server/engine/models/sha256.h"

#include <openssl/evp.h>
#include <openssl/sha.h>

#include <cstdint>
#include <utility>

#include "absl/log/check.h"
#include "absl/strings/escaping.h"

namespace kernelwire {

std::string Sha256::Of(std::string_view bytes) {
  Sha256 hash;
  hash.Add(bytes);
  return std::move(hash).Finish();
}

Sha256::Sha256() : context_(EVP_MD_CTX_new(), EVP_MD_CTX_free) {
  CHECK(context_ != nullptr && EVP_DigestInit_ex(context_.get(), EVP_sha256(), nullptr) == 1);
}

void Sha256::Add(std::string_view bytes) {
  EVP_DigestUpdate(context_.get(), bytes.data(), bytes.size());
}

std::string Sha256::Finish() && {
  std::string digest(SHA256_DIGEST_LENGTH, '\0');
  EVP_DigestFinal_ex(context_.get(), reinterpret_cast<uint8_t*>(digest.data()), nullptr);
  return absl::BytesToHexString(digest);
}

}  // namespace kernelwire
