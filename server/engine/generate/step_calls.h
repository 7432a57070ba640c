#pragma once

// A step is two calls: the model's graph writes logits, and the sampler's draws from them. Their
// requests name a resident tensor by its CacheTensor, as a decimal number.

#include <cstdint>
#include <string>
#include <vector>

#include "absl/strings/cord.h"
#include "kernelwire/v1/service.pb.h"
#include "server/engine/generate/contract.h"
#include "server/engine/generate/sampler_graph.h"
#include "server/engine/generate/sequence.h"

namespace kernelwire {

// `rows` are the step's and then its padding, which reads and writes `spare_page`.
v1::ExecuteRequest ForwardCall(const Contract& contract, const ModelStep& step, int64_t rows,
                               PageId spare_page);

struct SamplerCall {
  SamplerFeatures features;
  v1::ExecuteRequest request;
  std::vector<int32_t> shown_rows;
};
SamplerCall SamplerCallFor(const ModelStep& step, int64_t rows, int64_t vocabulary);

// The reply to a SamplerCall.
class Draws {
 public:
  Draws(const v1::ExecuteResponse& reply, std::vector<int32_t> shown_rows);

  // By row: kNoToken where the scores were not finite.
  const std::vector<TokenId>& tokens() const { return tokens_; }
  // Adds a row's token to a message, with what else its request asked for.
  void Report(int32_t index, const Row& row, v1::GenerateResponse& message) const;

 private:
  std::vector<TokenId> tokens_;
  std::vector<float> logprobs_;
  std::vector<TokenId> top_tokens_;
  std::vector<float> top_logprobs_;
  std::vector<int32_t> shown_rows_;
  v1::TensorData shown_;
};

}  // namespace kernelwire
