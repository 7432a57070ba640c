#include "server/rpc/services/gateway_service.h"

#include <algorithm>
#include <utility>

#include "absl/status/status_macros.h"
#include "graph/validate/fault.h"
#include "server/rpc/services/gateway_messages.h"
#include "server/rpc/services/gateway_state.h"
#include "server/rpc/transport/unary_rpc.h"

namespace kernelwire {
namespace {

// What every method gets besides its request.
struct Context {
  GatewayState& state;
  const Route& route;
  const Caller& caller;

  auto FindModel() const { return state.FindModel(route.engine.models()); }
};

template <typename Request, typename Response>
Route::Factory Immediate(const std::shared_ptr<GatewayState>& state,
                         absl::StatusOr<Response> (*answer)(const Context&, const Request&)) {
  return ImmediateFactory<Request>(
      [state, answer](const Route& route, const Caller& caller, const Request& request) {
        return answer({*state, route, caller}, request);
      });
}

absl::StatusOr<gateway::AbortResponse> Abort(const Context& context,
                                             const gateway::AbortRequest& request) {
  for (const std::string& id : request.request_ids()) {
    context.state.Abort({context.caller.tenant, id});
  }
  return gateway::AbortResponse();
}

absl::StatusOr<gateway::HealthCheckResponse> HealthCheck(
    const Context& context, const gateway::HealthCheckRequest& /*request*/) {
  ABSL_RETURN_IF_ERROR(context.FindModel().status());
  gateway::HealthCheckResponse response;
  response.set_healthy(!context.route.not_serving.stop_requested());
  return response;
}

absl::StatusOr<gateway::GetModelInfoResponse> GetModelInfo(
    const Context& context, const gateway::GetModelInfoRequest& /*request*/) {
  ABSL_ASSIGN_OR_RETURN(const auto model, context.FindModel());
  return InfoOf(*model, context.route.engine.options().model_dir);
}

absl::StatusOr<gateway::GetServerInfoResponse> GetServerInfo(
    const Context& /*context*/, const gateway::GetServerInfoRequest& /*request*/) {
  gateway::GetServerInfoResponse response;
  response.set_server_type("kernelwire");
  return response;
}

absl::StatusOr<gateway::GetLoadsResponse> GetLoads(const Context& context,
                                                   const gateway::GetLoadsRequest& /*request*/) {
  const GenerationMetrics::Counts counts = context.route.engine.generation_metrics().counts();
  gateway::GetLoadsResponse response;
  response.set_dp_rank_count(1);
  gateway::SchedulerLoad& load = *response.add_loads();
  load.set_num_running_reqs(counts.running);
  load.set_num_waiting_reqs(counts.waiting);
  load.set_num_total_reqs(counts.running + counts.waiting);
  load.set_num_used_tokens(counts.held_tokens);
  load.set_max_total_num_tokens(counts.cache_tokens);
  load.set_token_usage(static_cast<double>(counts.held_tokens) /
                       static_cast<double>(std::max<int64_t>(counts.cache_tokens, 1)));
  return response;
}

// The gateway joins a list of texts into one, which the server cannot tell from a single text. It
// would take UNIMPLEMENTED for a fault of the server's.
absl::StatusOr<gateway::EmbedResponse> Embed(const Context& /*context*/,
                                             const gateway::EmbedRequest& /*request*/) {
  return Refuse(Reason::kInvalidValue, "",
                "the server gives no embeddings through the gateway, which would embed a list of "
                "texts as one text; call a saved embedder with kernelwire's own client");
}

}  // namespace

ServiceDefinition GatewayService(std::string model_name) {
  const auto state = std::make_shared<GatewayState>(std::move(model_name));
  return {
      *gateway::GenerateRequest::descriptor()->file()->FindServiceByName("VllmEngine"),
      {
          {"Generate", [state](const Route& route) { return NewGatewayGenerateRpc(route, state); }},
          {"Abort", Immediate(state, Abort)},
          {"Embed", Immediate(state, Embed)},
          {"HealthCheck", Immediate(state, HealthCheck)},
          {"GetModelInfo", Immediate(state, GetModelInfo)},
          {"GetServerInfo", Immediate(state, GetServerInfo)},
          {"GetLoads", Immediate(state, GetLoads)},
      }};
}

}  // namespace kernelwire
