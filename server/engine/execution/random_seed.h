#pragma once

#include <openssl/rand.h>

#include <cstdint>

#include "absl/log/check.h"

namespace kernelwire {

// For a caller that gives no seed. A graph can output its seed, which must tell nothing about
// another tenant's, so the generator is a cryptographic one.
inline int64_t RandomSeed() {
  int64_t seed = 0;
  CHECK_EQ(RAND_bytes(reinterpret_cast<unsigned char*>(&seed), sizeof seed), 1);
  return seed;
}

}  // namespace kernelwire
