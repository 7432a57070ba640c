#include "server/rpc/services/gateway_messages.h"

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <limits>
#include <span>
#include <string_view>
#include <system_error>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "google/protobuf/unknown_field_set.h"
#include "graph/validate/fault.h"
#include "server/engine/models/model_folder.h"

namespace kernelwire {
namespace {

// They are searched for after every token.
constexpr int kMaxStops = 64;
constexpr size_t kMaxStopBytes = 1024;

// Always INVALID_ARGUMENT. The gateway takes UNIMPLEMENTED for a fault of the server's, retries it,
// and in the end stops sending to that server.
absl::Status RefuseSetting(std::string_view field, std::string_view problem) {
  return Refuse(Reason::kInvalidValue, std::string(field), absl::StrCat(field, " ", problem));
}

absl::Status CheckAllKnown(const google::protobuf::Message& message, std::string_view field) {
  const auto& unknown = message.GetReflection()->GetUnknownFields(message);
  if (unknown.empty()) return absl::OkStatus();
  return RefuseSetting(
      field, absl::StrCat("has a setting that this server does not implement (field ",
                          unknown.field(0).number(),
                          "), such as response_format, a grammar, a forced tool call, min_tokens, "
                          "the prompt's logprobs or an image"));
}

absl::Status CheckSettings(const gateway::SamplingParams& settings) {
  ABSL_RETURN_IF_ERROR(CheckAllKnown(settings, "sampling_params"));
  if (settings.n() > 1) {
    return RefuseSetting("n",
                         absl::StrCat("is ", settings.n(), "; send a request for each sample"));
  }
  const auto is_bad = [](const std::string& stop) {
    return stop.empty() || stop.size() > kMaxStopBytes;
  };
  if (settings.stop_size() > kMaxStops || std::ranges::any_of(settings.stop(), is_bad)) {
    return RefuseSetting("stop", absl::StrCat("takes up to ", kMaxStops, " strings of 1 to ",
                                              kMaxStopBytes, " bytes"));
  }
  return absl::OkStatus();
}

v1::Sampling ToSampling(const gateway::SamplingParams& theirs) {
  v1::Sampling ours;
  ours.set_temperature(theirs.has_temperature() ? theirs.temperature() : 1);
  ours.set_top_k(std::min<int64_t>(theirs.top_k(), std::numeric_limits<int32_t>::max()));
  if (theirs.top_p() != 0) ours.set_top_p(theirs.top_p());
  ours.set_min_p(theirs.min_p());
  if (theirs.has_seed()) ours.set_seed(theirs.seed());
  if (theirs.repetition_penalty() != 0) ours.set_repetition_penalty(theirs.repetition_penalty());
  ours.set_presence_penalty(theirs.presence_penalty());
  ours.set_frequency_penalty(theirs.frequency_penalty());
  *ours.mutable_logit_bias() = theirs.logit_bias();
  return ours;
}

// The gateway gives a plain prompt no BOS. A model that needs one has its id in this file.
void AddFirstToken(const Model& model, std::span<const uint32_t> prompt,
                   v1::GenerateRequest& call) {
  const auto file = model.files().find("first_token.txt");
  int32_t token = 0;
  if (file == model.files().end() || !absl::SimpleAtoi(file->second, &token)) return;
  if (prompt.empty() || std::cmp_not_equal(prompt[0], token)) call.add_prompt(token);
}

}  // namespace

gateway::GetModelInfoResponse InfoOf(const Model& model, const std::string& model_dir) {
  std::error_code ignored;
  std::filesystem::path folder = std::filesystem::absolute(model_dir, ignored);
  if (!HoldsModel(folder)) folder /= model.name();

  gateway::GetModelInfoResponse response;
  response.set_served_model_name(model.name());
  response.set_model_path(folder.string());
  response.set_tokenizer_path(folder.string());

  const v1::GenerationInfo& info = model.generator()->info();
  response.set_is_generation(true);
  response.set_max_context_length(info.max_length());
  response.set_vocab_size(info.vocabulary());
  *response.mutable_eos_token_ids() = info.stop_tokens();
  if (const auto file = model.files().find("generation_config.json"); file != model.files().end()) {
    response.set_default_sampling_params_json(file->second);
  }
  return response;
}

absl::StatusOr<v1::GenerateRequest> ToCall(const Model& model,
                                           const gateway::GenerateRequest& request) {
  const gateway::SamplingParams& settings = request.sampling_params();
  ABSL_RETURN_IF_ERROR(CheckAllKnown(request, "the request"));
  ABSL_RETURN_IF_ERROR(CheckAllKnown(request.tokenized(), "tokenized"));
  ABSL_RETURN_IF_ERROR(CheckSettings(settings));

  // An id beyond int32 turns negative, which the engine refuses.
  const auto& prompt = request.tokenized().input_ids();
  const auto& stop_tokens = settings.stop_token_ids();
  v1::GenerateRequest call;
  call.set_model(model.name());
  AddFirstToken(model, {prompt.data(), static_cast<size_t>(prompt.size())}, call);
  call.mutable_prompt()->Add(prompt.begin(), prompt.end());
  call.mutable_stop_tokens()->Assign(stop_tokens.begin(), stop_tokens.end());
  call.set_ignore_model_stop_tokens(settings.ignore_eos());
  if (settings.has_max_tokens()) call.set_max_new_tokens(settings.max_tokens());
  if (settings.has_logprobs()) call.set_logprobs(settings.logprobs());
  *call.mutable_sampling() = ToSampling(settings);
  return call;
}

}  // namespace kernelwire
