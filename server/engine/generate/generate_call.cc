#include "server/engine/generate/generate_call.h"

#include <cmath>
#include <limits>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "graph/validate/fault.h"
#include "server/engine/execution/random_seed.h"

namespace kernelwire {
namespace {

// Every step sends them to the device, and all its requests wait for that.
constexpr int kMaxBiases = 4096;

template <typename Value>
absl::Status Require(bool holds, std::string_view field, Value value, std::string_view expected) {
  if (holds) return absl::OkStatus();
  return Refuse(Reason::kInvalidValue, std::string(field),
                absl::StrCat(field, " is ", value, "; expected ", expected));
}

absl::Status CheckToken(TokenId token, int64_t vocabulary, std::string_view field, int64_t index) {
  if (token >= 0 && token < vocabulary) return absl::OkStatus();
  const std::string place = absl::StrCat(field, "[", index, "]");
  return Refuse(Reason::kIndexOutOfRange, place,
                absl::StrFormat("%s: the token %d is outside the model's vocabulary, 0 to %d",
                                place, token, vocabulary - 1));
}

absl::Status CheckTokens(std::span<const TokenId> tokens, int64_t vocabulary,
                         std::string_view field) {
  for (int64_t i = 0; i < std::ssize(tokens); ++i) {
    ABSL_RETURN_IF_ERROR(CheckToken(tokens[i], vocabulary, field, i));
  }
  return absl::OkStatus();
}

// Each comparison is false for NaN.
absl::Status CheckSampling(const v1::Sampling& s, int64_t vocabulary) {
  absl::Status status;
  status.Update(Require(s.temperature() >= 0 && std::isfinite(s.temperature()),
                        "sampling.temperature", s.temperature(), "a finite number from 0"));
  status.Update(Require(s.top_k() >= 0, "sampling.top_k", s.top_k(), "0 or more"));
  status.Update(Require(s.top_p() >= 0 && s.top_p() <= 1, "sampling.top_p", s.top_p(), "0 to 1"));
  status.Update(Require(s.min_p() >= 0 && s.min_p() <= 1, "sampling.min_p", s.min_p(), "0 to 1"));
  status.Update(Require(s.repetition_penalty() > 0 && std::isfinite(s.repetition_penalty()),
                        "sampling.repetition_penalty", s.repetition_penalty(),
                        "a finite number above 0"));
  status.Update(Require(std::isfinite(s.presence_penalty()), "sampling.presence_penalty",
                        s.presence_penalty(), "a finite number"));
  status.Update(Require(std::isfinite(s.frequency_penalty()), "sampling.frequency_penalty",
                        s.frequency_penalty(), "a finite number"));
  if (s.logit_bias_size() > kMaxBiases) {
    return Refuse(Reason::kInvalidValue, "sampling.logit_bias",
                  absl::StrCat("sampling.logit_bias has ", s.logit_bias_size(),
                               " tokens; expected at most ", kMaxBiases));
  }
  for (const auto& [token, bias] : s.logit_bias()) {
    ABSL_RETURN_IF_ERROR(CheckToken(token, vocabulary, "sampling.logit_bias", token));
    status.Update(Require(bias < std::numeric_limits<float>::infinity(), "sampling.logit_bias",
                          bias, "finite numbers, or -infinity"));
  }
  return status;
}

// The length at which the sequence ends. The last token is never read, so it needs no room.
absl::StatusOr<int64_t> FinalLength(const v1::GenerateRequest& message,
                                    const v1::GenerationInfo& model) {
  const int64_t prompt = message.prompt_size();
  if (prompt == 0) return Refuse(Reason::kAttributeNotSet, "prompt", "prompt has no tokens");
  const int64_t room = model.max_length() + 1 - prompt;
  const int64_t wanted =
      message.has_max_new_tokens() ? message.max_new_tokens() : std::max<int64_t>(room, 1);
  ABSL_RETURN_IF_ERROR(Require(wanted >= 1, "max_new_tokens", wanted, "1 or more"));
  if (wanted <= room) return prompt + wanted;
  const bool is_cache = model.max_length() == model.cache_tokens();
  return Refuse(
      Reason::kInvalidValue, room < 1 ? "prompt" : "max_new_tokens",
      absl::StrFormat("the prompt has %d tokens, and is to get %d more; the model's %s "
                      "leaves room for %d in all",
                      prompt, wanted, is_cache ? "KV cache" : "context", model.max_length() + 1));
}

void FillDefaults(v1::Sampling& sampling) {
  if (!sampling.has_top_p()) sampling.set_top_p(1);
  if (!sampling.has_repetition_penalty()) sampling.set_repetition_penalty(1);
  if (!sampling.has_seed()) sampling.set_seed(RandomSeed());
}

}  // namespace

absl::StatusOr<std::shared_ptr<GenerateCall>> GenerateCall::Create(
    const Caller& caller, v1::GenerateRequest message, const v1::GenerationInfo& model) {
  auto request = std::make_shared<GenerateCall>();
  const v1::Sampling& sampling = request->sampling = std::move(*message.mutable_sampling());
  FillDefaults(request->sampling);
  ABSL_ASSIGN_OR_RETURN(request->final_length, FinalLength(message, model));
  ABSL_RETURN_IF_ERROR(CheckTokens(message.prompt(), model.vocabulary(), "prompt"));
  ABSL_RETURN_IF_ERROR(CheckTokens(message.stop_tokens(), model.vocabulary(), "stop_tokens"));
  ABSL_RETURN_IF_ERROR(CheckSampling(sampling, model.vocabulary()));
  ABSL_RETURN_IF_ERROR(Require(message.logprobs() >= 0 && message.logprobs() <= kMaxTopLogprobs,
                               "logprobs", message.logprobs(),
                               absl::StrCat("0 to ", kMaxTopLogprobs)));

  request->caller = caller;
  request->tenant = caller.tenant;
  request->tokens.assign(message.prompt().begin(), message.prompt().end());
  request->prompt_tokens = request->length();
  request->stop_tokens.insert(message.stop_tokens().begin(), message.stop_tokens().end());
  if (!message.ignore_model_stop_tokens()) {
    request->stop_tokens.insert(model.stop_tokens().begin(), model.stop_tokens().end());
  }
  if (message.has_logprobs()) request->logprobs = message.logprobs();
  request->returns_logits = message.return_logits();
  request->reads_history = sampling.repetition_penalty() != 1 || sampling.presence_penalty() != 0 ||
                           sampling.frequency_penalty() != 0;
  for (const auto& [token, bias] : sampling.logit_bias()) request->adjustments_[token].bias = bias;
  return request;
}

const Adjustments& GenerateCall::adjustments() {
  for (; reads_history && penalized_tokens_ < length(); ++penalized_tokens_) {
    const TokenId token = tokens[penalized_tokens_];
    if (penalized_tokens_ >= prompt_tokens) {
      Penalize(token, adjustments_);
    } else if (sampling.repetition_penalty() != 1) {
      adjustments_[token].factor = sampling.repetition_penalty();
    }
  }
  return adjustments_;
}

void GenerateCall::Penalize(TokenId token, Adjustments& adjustments) const {
  Adjustment& adjustment = adjustments[token];
  adjustment.factor = sampling.repetition_penalty();
  adjustment.penalty = sampling.presence_penalty() +
                       static_cast<float>(++adjustment.count) * sampling.frequency_penalty();
}

}  // namespace kernelwire
