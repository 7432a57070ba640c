#pragma once

#include <cstdint>
#include <random>

#include "kernelwire/v1/generation.pb.h"

namespace kernelwire::cli::load {

struct Options;

// Makes the requests of --generate: the shared prefix, and then random tokens. Thread-safe.
class Prompts {
 public:
  // `common` has the model and the sampling settings.
  Prompts(v1::GenerateRequest common, int64_t vocabulary, const Options& options);

  // The seed settles the prompt, and the server's draws.
  v1::GenerateRequest NewRequest(uint64_t seed) const;
  int64_t new_tokens() const { return common_.max_new_tokens(); }

 private:
  void Extend(v1::GenerateRequest& request, int length, std::mt19937_64& random) const;

  v1::GenerateRequest common_;
  int32_t last_token_;
  int prompt_tokens_;
};

}  // namespace kernelwire::cli::load
