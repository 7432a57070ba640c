#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <stop_token>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/status_macros.h"
#include "absl/synchronization/mutex.h"
#include "server/rpc/services/gateway_messages.h"
#include "server/rpc/services/gateway_service.h"
#include "server/rpc/services/gateway_state.h"
#include "server/rpc/services/stop_strings.h"

namespace kernelwire {
namespace {

void AddLogprobs(int32_t token, const v1::GenerateResponse::Logprobs& ours,
                 gateway::OutputLogProbs& theirs) {
  theirs.add_token_ids(token);
  theirs.add_token_logprobs(ours.logprob());
  gateway::TopLogProbs& top = *theirs.add_top_logprobs();
  top.mutable_token_ids()->Assign(ours.top_tokens().begin(), ours.top_tokens().end());
  *top.mutable_values() = ours.top_logprobs();
}

// Streams one generation as chunks, and then as a whole. The model never waits for the reader:
// tokens that arrive during a write join the next chunk.
//
// The gateway cuts the text at a stop string, but lets the generation run on. So this ends it.
class GatewayGenerateRpc final : public Rpc {
 public:
  GatewayGenerateRpc(const Route& route, std::shared_ptr<GatewayState> state)
      : Rpc(route), state_(std::move(state)) {}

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
      absl::ReleasableMutexLock lock(mutex_);
      if (!end_) end_ = std::move(status);
      Advance(lock);
    };
    route().engine.Generate(
        generation, std::move(call), [this](const v1::GenerateResponse& message) { Take(message); },
        std::move(end));
    return absl::OkStatus();
  }

  void Take(const v1::GenerateResponse& message) {
    absl::ReleasableMutexLock lock(mutex_);
    if (end_) return;
    Append(message);
    if (!message.logprobs().empty()) {
      held_bytes_ += 2 * static_cast<int64_t>(message.ByteSizeLong());
      held_ = route().engine.admission().Hold(caller().tenant, held_bytes_);
    }
    const bool has_matched = whole_.has_matched_stop_str();
    if (has_matched) end_ = absl::OkStatus();
    Advance(lock);
    if (has_matched) stop_.request_stop();
  }

  // Up to the token that completes a stop string.
  void Append(const v1::GenerateResponse& message) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    whole_.set_prompt_tokens(message.usage().prompt_tokens());
    whole_.set_cached_tokens(message.usage().cached_tokens());
    for (int i = 0; i < message.tokens_size(); ++i) {
      const int32_t token = message.tokens(i);
      chunk_.add_token_ids(token);
      whole_.add_output_ids(token);
      if (i < message.logprobs_size()) {
        AddLogprobs(token, message.logprobs(i), *chunk_.mutable_output_logprobs());
        AddLogprobs(token, message.logprobs(i), *whole_.mutable_output_logprobs());
      }
      if (const auto stop = stop_strings_ ? stop_strings_->Add(token) : std::nullopt) {
        whole_.set_matched_stop_str(*stop);
        return whole_.set_finish_reason("stop");
      }
    }
    if (message.finish_reason() == v1::FINISH_REASON_LENGTH) whole_.set_finish_reason("length");
    if (message.finish_reason() == v1::FINISH_REASON_STOP) {
      whole_.set_finish_reason("stop");
      whole_.set_matched_token_id(*whole_.output_ids().rbegin());
    }
  }

  // Writes or finishes, unless a write is under way. That makes system calls, so it unlocks first.
  void Advance(absl::ReleasableMutexLock& lock) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const bool has_chunk = !chunk_.token_ids().empty();
    if (is_writing_ || (!has_chunk && !end_)) return lock.Release();
    is_writing_ = true;
    gateway::GenerateResponse response;
    if (!has_chunk) {
      whole_.set_completion_tokens(whole_.output_ids_size());
      response.mutable_complete()->Swap(&whole_);
      const absl::Status end = *end_;
      lock.Release();
      return end.ok() ? Reply(Serialize(response)) : Finish(end);
    }
    chunk_.set_prompt_tokens(whole_.prompt_tokens());
    chunk_.set_cached_tokens(whole_.cached_tokens());
    chunk_.set_completion_tokens(chunk_.token_ids_size());
    response.mutable_chunk()->Swap(&chunk_);
    lock.Release();

    const absl::StatusOr<grpc::ByteBuffer> bytes = Serialize(response);
    if (!bytes.ok()) return Finish(bytes.status());
    Write(*bytes, [this](bool /*ok*/) {
      absl::ReleasableMutexLock lock(mutex_);
      is_writing_ = false;
      Advance(lock);
    });
  }

  const std::shared_ptr<GatewayState> state_;
  std::shared_ptr<const Model> model_;
  std::optional<StopStrings> stop_strings_;
  // Ends the generation: on a cancel, an Abort or a stop string.
  std::stop_source stop_;
  std::optional<std::stop_callback<std::function<void()>>> on_cancel_;

  absl::Mutex mutex_;
  gateway::GenerateStreamChunk chunk_ ABSL_GUARDED_BY(mutex_);  // Unsent.
  gateway::GenerateComplete whole_ ABSL_GUARDED_BY(mutex_);
  // For the logprobs in those two.
  int64_t held_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  Quota::Share held_ ABSL_GUARDED_BY(mutex_);
  bool is_writing_ ABSL_GUARDED_BY(mutex_) = false;
  std::optional<absl::Status> end_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

std::shared_ptr<Rpc> NewGatewayGenerateRpc(const Route& route,
                                           std::shared_ptr<GatewayState> state) {
  return std::make_shared<GatewayGenerateRpc>(route, std::move(state));
}

}  // namespace kernelwire
