#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <stop_token>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/any_invocable.h"
#include "absl/status/statusor.h"
#include "kernelwire/v1/generation.pb.h"
#include "server/engine/admission/admission.h"
#include "server/engine/caller.h"
#include "server/engine/generate/sequence.h"

namespace kernelwire {

inline constexpr int kMaxTopLogprobs = 20;

// Takes the messages of one generation, in order and before its StatusDone. It must not block.
using Emit = absl::AnyInvocable<void(v1::GenerateResponse)>;

// What a request's bias and penalties make of one token's logit x:
// (x + bias < 0 ? (x + bias) * factor : (x + bias) / factor) - penalty.
struct Adjustment {
  float bias = 0;
  float factor = 1;
  float penalty = 0;
  int32_t count = 0;  // Of the token in the output.
};
using Adjustments = absl::flat_hash_map<TokenId, Adjustment>;

// A Generate call that is valid for its model.
struct GenerateCall : TokenSequence {
  static absl::StatusOr<std::shared_ptr<GenerateCall>> Create(const Caller& caller,
                                                              v1::GenerateRequest message,
                                                              const v1::GenerationInfo& model);

  // For the draw that follows its tokens. It brings them up to date.
  const Adjustments& adjustments();
  // Accounts for one more token of output.
  void Penalize(TokenId token, Adjustments& adjustments) const;

  Caller caller;
  v1::Sampling sampling;  // With every default filled in.
  std::optional<int32_t> logprobs;
  bool returns_logits = false;
  int64_t prompt_tokens = 0;

  Emit emit;
  StatusDone done;  // Null once it has run.
  // Keeps the engine from being idle while a step refers to it.
  std::shared_ptr<Admission::Ticket> ticket;
  Caller::Clock::time_point last_token = Caller::Clock::now();  // At first, its arrival.
  std::optional<std::stop_callback<std::function<void()>>> on_cancel;

 private:
  Adjustments adjustments_;
  int64_t penalized_tokens_ = 0;
};

inline GenerateCall& CallOf(const Row& row) { return static_cast<GenerateCall&>(*row.sequence); }

}  // namespace kernelwire
