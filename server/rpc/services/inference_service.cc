#include "server/rpc/services/inference_service.h"

#include <chrono>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/time/time.h"
#include "graph/validate/fault.h"
#include "inference/inference.pb.h"
#include "server/rpc/services/call_stream_rpc.h"
#include "server/rpc/services/inference_messages.h"
#include "server/rpc/transport/unary_rpc.h"

namespace kernelwire {
namespace {

template <typename Request, typename Response>
Route::Factory Immediate(absl::StatusOr<Response> (*answer)(const Route&, const Request&)) {
  return ImmediateFactory<Request>(
      [answer](const Route& route, const Caller& /*caller*/, const Request& request) {
        return answer(route, request);
      });
}

absl::StatusOr<inference::ServerLiveResponse> ServerLive(
    const Route& /*route*/, const inference::ServerLiveRequest& /*request*/) {
  inference::ServerLiveResponse response;
  response.set_live(true);
  return response;
}

absl::StatusOr<inference::ServerReadyResponse> ServerReady(
    const Route& route, const inference::ServerReadyRequest& /*request*/) {
  inference::ServerReadyResponse response;
  response.set_ready(!route.not_serving.stop_requested());
  return response;
}

absl::StatusOr<inference::ServerMetadataResponse> ServerMetadata(
    const Route& route, const inference::ServerMetadataRequest& /*request*/) {
  inference::ServerMetadataResponse response;
  response.set_name("kernelwire");
  response.set_version(route.engine.options().version);
  response.add_extensions("model_configuration");
  response.add_extensions("statistics");
  return response;
}

absl::StatusOr<inference::ModelReadyResponse> ModelReady(
    const Route& route, const inference::ModelReadyRequest& request) {
  inference::ModelReadyResponse response;
  response.set_ready(
      !route.not_serving.stop_requested() &&
      FindInferenceModel(route.engine.models(), request.name(), request.version()).ok());
  return response;
}

absl::StatusOr<inference::ModelMetadataResponse> ModelMetadata(
    const Route& route, const inference::ModelMetadataRequest& request) {
  ABSL_ASSIGN_OR_RETURN(const auto model, FindInferenceModel(route.engine.models(), request.name(),
                                                             request.version()));
  return MetadataOf(*model);
}

absl::StatusOr<inference::ModelConfigResponse> ModelConfig(
    const Route& route, const inference::ModelConfigRequest& request) {
  ABSL_ASSIGN_OR_RETURN(const auto model, FindInferenceModel(route.engine.models(), request.name(),
                                                             request.version()));
  inference::ModelConfigResponse response;
  *response.mutable_config() = ConfigOf(*model);
  return response;
}

inference::ModelStatistics StatisticsOf(const Model& model) {
  const Model::Statistics ours = model.statistics();
  inference::ModelStatistics theirs;
  theirs.set_name(model.name());
  theirs.set_version(kModelVersion);
  theirs.set_last_inference(absl::ToUnixMillis(ours.last_call));
  theirs.set_inference_count(ours.rows);
  theirs.set_execution_count(ours.launches);

  const auto set = [](inference::StatisticDuration* to, int64_t count,
                      std::chrono::nanoseconds time) {
    to->set_count(count);
    to->set_ns(time.count());
  };
  inference::InferStatistics& times = *theirs.mutable_inference_stats();
  set(times.mutable_success(), ours.successes, ours.success_time);
  set(times.mutable_fail(), ours.failures, ours.failure_time);
  set(times.mutable_queue(), ours.successes, ours.queue_time);
  set(times.mutable_compute_input(), ours.successes, ours.copy_time);
  set(times.mutable_compute_infer(), ours.successes, ours.device_time);
  set(times.mutable_compute_output(), ours.successes, {});
  return theirs;
}

absl::StatusOr<inference::ModelStatisticsResponse> ModelStatistics(
    const Route& route, const inference::ModelStatisticsRequest& request) {
  inference::ModelStatisticsResponse response;
  if (request.name().empty()) {
    for (const auto& [name, model] : route.engine.models().all()) {
      *response.add_model_stats() = StatisticsOf(*model);
    }
    return response;
  }
  ABSL_ASSIGN_OR_RETURN(const auto model, FindInferenceModel(route.engine.models(), request.name(),
                                                             request.version()));
  *response.add_model_stats() = StatisticsOf(*model);
  return response;
}

void ModelInfer(const Route& route, const Caller& caller, grpc::ByteBuffer& bytes,
                Done<grpc::ByteBuffer> reply) {
  inference::ModelInferRequest request;
  if (absl::Status parsed = Parse(bytes, request); !parsed.ok()) return reply(parsed);
  Inference inference;
  absl::StatusOr<v1::ExecuteRequest> call = inference.ToCall(route.engine.models(), request);
  if (!call.ok()) return reply(call.status());
  route.engine.Execute(caller, *std::move(call),
                       [inference = std::move(inference), reply = std::move(reply)](
                           const absl::StatusOr<v1::ExecuteResponse>& result) mutable {
                         if (!result.ok()) return reply(result.status());
                         inference.SetResult(*result);
                         reply(Serialize(inference.response()));
                       });
}

grpc::ByteBuffer ToStreamAnswer(Inference& inference,
                                const absl::StatusOr<v1::ExecuteResponse>& result) {
  inference::ModelStreamInferResponse answer;
  inference::ModelInferResponse& response = *answer.mutable_infer_response();
  if (result.ok()) {
    inference.SetResult(*result);
    response = std::move(inference.response());
  } else {
    answer.set_error_message(ToRpcMessage(result.status()));
    response.set_id(inference.response().id());
  }
  (*response.mutable_parameters())["triton_final_response"].set_bool_param(true);
  absl::StatusOr<grpc::ByteBuffer> bytes = Serialize(answer);
  return bytes.ok() ? *std::move(bytes) : ToStreamAnswer(inference, bytes.status());
}

absl::StatusOr<StreamedCall> ReadInferCall(const ModelRepository& models, ParseMessage parse) {
  inference::ModelInferRequest request;
  ABSL_RETURN_IF_ERROR(parse(request));
  Inference inference;
  StreamedCall streamed;
  if (absl::StatusOr<v1::ExecuteRequest> call = inference.ToCall(models, request); call.ok()) {
    *streamed.request->mutable_call() = *std::move(call);
  } else {
    streamed.request = call.status();
  }
  streamed.to_answer = [inference = std::move(inference)](
                           const absl::StatusOr<v1::ExecuteResponse>& result) mutable {
    return ToStreamAnswer(inference, result);
  };
  return streamed;
}

}  // namespace

ServiceDefinition InferenceService() {
  return {*inference::ModelConfig::descriptor()->file()->FindServiceByName("GRPCInferenceService"),
          {
              {"ServerLive", Immediate(ServerLive)},
              {"ServerReady", Immediate(ServerReady)},
              {"ModelReady", Immediate(ModelReady)},
              {"ServerMetadata", Immediate(ServerMetadata)},
              {"ModelMetadata", Immediate(ModelMetadata)},
              {"ModelInfer", UnaryCallFactory(ModelInfer)},
              {"ModelStreamInfer", CallStreamFactory(ReadInferCall)},
              {"ModelConfig", Immediate(ModelConfig)},
              {"ModelStatistics", Immediate(ModelStatistics)},
          }};
}

}  // namespace kernelwire
