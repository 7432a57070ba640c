#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <stop_token>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "server/rpc/services/gateway_messages.h"
#include "server/rpc/services/gateway_service.h"
#include "server/rpc/services/gateway_state.h"
#include "server/rpc/services/stop_strings.h"
#include "server/rpc/services/token_stream_rpc.h"

namespace kernelwire {
namespace {

gateway::GenerateStreamChunk ToChunk(const v1::GenerateResponse& message) {
  gateway::GenerateStreamChunk chunk;
  chunk.mutable_token_ids()->Assign(message.tokens().begin(), message.tokens().end());
  chunk.set_prompt_tokens(message.usage().prompt_tokens());
  chunk.set_cached_tokens(message.usage().cached_tokens());
  chunk.set_completion_tokens(message.tokens_size());
  for (int i = 0; i < message.logprobs_size(); ++i) {
    const v1::GenerateResponse::Logprobs& ours = message.logprobs(i);
    gateway::OutputLogProbs& theirs = *chunk.mutable_output_logprobs();
    theirs.add_token_ids(message.tokens(i));
    theirs.add_token_logprobs(ours.logprob());
    gateway::TopLogProbs& top = *theirs.add_top_logprobs();
    top.mutable_token_ids()->Assign(ours.top_tokens().begin(), ours.top_tokens().end());
    *top.mutable_values() = ours.top_logprobs();
  }
  return chunk;
}

// Streams one generation as chunks, and then as a whole.
//
// The gateway cuts the text at a stop string, but lets the generation run on. So this ends it.
class GatewayGenerateRpc final : public TokenStreamRpc {
 public:
  GatewayGenerateRpc(const Route& route, std::shared_ptr<GatewayState> state)
      : TokenStreamRpc(route), state_(std::move(state)) {}

 private:
  void Begin() override {
    ReadRequest([this](grpc::ByteBuffer& bytes) {
      if (const absl::Status started = Start(bytes); !started.ok()) Finish(started);
    });
  }

  absl::Status Start(grpc::ByteBuffer& bytes) {
    gateway::GenerateRequest request;
    ABSL_RETURN_IF_ERROR(Parse(bytes, request));
    ABSL_ASSIGN_OR_RETURN(model_, state_->FindModel(route().engine.models()));
    ABSL_ASSIGN_OR_RETURN(v1::GenerateRequest call, ToCall(*model_, request));
    const auto& stops = request.sampling_params().stop();
    const auto table = model_->files().find(kTokenBytesFile);
    if (!stops.empty() && table != model_->files().end()) {
      stop_strings_.emplace(table->second, std::vector(stops.begin(), stops.end()));
    }

    Caller generation = caller();
    on_cancel_.emplace(generation.cancelled, [this] { stop_.request_stop(); });
    generation.cancelled = stop_.get_token();
    const auto entry = state_->Add({generation.tenant, request.request_id()}, stop_);
    auto end = [this, entry, self = shared_from_this()](absl::Status status) {
      state_->Remove(entry);
      End(std::move(status));
    };
    route().engine.Generate(
        generation, std::move(call),
        [this](v1::GenerateResponse message) { Take(std::move(message)); }, std::move(end));
    return absl::OkStatus();
  }

  // Queues the tokens up to the one that completes a stop string.
  void Take(v1::GenerateResponse message) {
    if (matched_stop_) return;
    for (int i = 0; stop_strings_ && i < message.tokens_size(); ++i) {
      matched_stop_ = stop_strings_->Add(message.tokens(i));
      if (!matched_stop_) continue;
      message.mutable_tokens()->Truncate(i + 1);
      while (message.logprobs_size() > i + 1) message.mutable_logprobs()->RemoveLast();
      message.set_finish_reason(v1::FINISH_REASON_STOP);
    }
    Queue(std::move(message));
    if (!matched_stop_) return;
    End(absl::OkStatus());
    stop_.request_stop();
  }

  absl::StatusOr<grpc::ByteBuffer> Encode(const v1::GenerateResponse& message) override {
    gateway::GenerateResponse response;
    const gateway::GenerateStreamChunk& chunk = *response.mutable_chunk() = ToChunk(message);
    whole_.mutable_output_ids()->MergeFrom(chunk.token_ids());
    whole_.set_prompt_tokens(chunk.prompt_tokens());
    whole_.set_cached_tokens(chunk.cached_tokens());
    finish_reason_ = message.finish_reason();
    if (chunk.has_output_logprobs()) {
      whole_.mutable_output_logprobs()->MergeFrom(chunk.output_logprobs());
      held_bytes_ += static_cast<int64_t>(chunk.ByteSizeLong());
      held_ = route().engine.admission().Hold(caller().tenant, held_bytes_);
    }
    return Serialize(response);
  }

  void Succeed() override {
    whole_.set_completion_tokens(whole_.output_ids_size());
    whole_.set_finish_reason(finish_reason_ == v1::FINISH_REASON_STOP ? "stop" : "length");
    if (matched_stop_) {
      whole_.set_matched_stop_str(*matched_stop_);
    } else if (finish_reason_ == v1::FINISH_REASON_STOP) {
      whole_.set_matched_token_id(*whole_.output_ids().rbegin());
    }
    gateway::GenerateResponse response;
    response.mutable_complete()->Swap(&whole_);
    Reply(Serialize(response));
  }

  const std::shared_ptr<GatewayState> state_;
  std::shared_ptr<const Model> model_;
  std::optional<StopStrings> stop_strings_;
  std::optional<std::string_view> matched_stop_;
  // Ends the generation: on a cancel, an Abort or a stop string.
  std::stop_source stop_;
  std::optional<std::stop_callback<std::function<void()>>> on_cancel_;

  // What has been encoded.
  gateway::GenerateComplete whole_;
  v1::FinishReason finish_reason_ = v1::FINISH_REASON_UNSPECIFIED;
  int64_t held_bytes_ = 0;  // For its logprobs.
  Quota::Share held_;
};

}  // namespace

std::shared_ptr<Rpc> NewGatewayGenerateRpc(const Route& route,
                                           std::shared_ptr<GatewayState> state) {
  return std::make_shared<GatewayGenerateRpc>(route, std::move(state));
}

}  // namespace kernelwire
