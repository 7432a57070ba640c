#include "client/cli/load/prompts.h"

#include <cstdint>
#include <random>
#include <utility>

#include "client/cli/load/options.h"

namespace kernelwire::cli::load {

Prompts::Prompts(v1::GenerateRequest common, int64_t vocabulary, const Options& options)
    : common_(std::move(common)),
      last_token_(static_cast<int32_t>(vocabulary - 1)),
      prompt_tokens_(options.prompt_tokens) {
  common_.set_max_new_tokens(options.new_tokens);
  common_.set_ignore_model_stop_tokens(true);
  std::mt19937_64 random(options.seed);
  Extend(common_, options.shared_tokens, random);
}

v1::GenerateRequest Prompts::NewRequest(uint64_t seed) const {
  std::mt19937_64 random(seed);
  v1::GenerateRequest request = common_;
  request.mutable_sampling()->set_seed(static_cast<int64_t>(random() >> 1));
  Extend(request, prompt_tokens_, random);
  return request;
}

void Prompts::Extend(v1::GenerateRequest& request, int length, std::mt19937_64& random) const {
  std::uniform_int_distribution<int32_t> token(0, last_token_);
  while (request.prompt_size() < length) request.add_prompt(token(random));
}

}  // namespace kernelwire::cli::load
