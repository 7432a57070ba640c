#pragma once

#include <openssl/types.h>

#include <memory>
#include <string>
#include <string_view>

namespace kernelwire {

// Hashes bytes that come in chunks.
class Sha256 {
 public:
  static std::string Of(std::string_view bytes);

  Sha256();

  void Add(std::string_view bytes);
  // In lower-case hexadecimal.
  std::string Finish() &&;

 private:
  std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> context_;
};

}  // namespace kernelwire
