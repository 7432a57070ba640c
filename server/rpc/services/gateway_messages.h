#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "gateway/gateway.pb.h"
#include "kernelwire/v1/service.pb.h"
#include "server/engine/models/model.h"

// The gateway's messages, in terms of the engine's.

namespace kernelwire {

namespace gateway = ::vllm::grpc::engine;

// Whether it is a language model or an embedder.
bool SuitsGateway(const Model& model);
// For a model that does.
gateway::GetModelInfoResponse InfoOf(const Model& model, const std::string& model_dir);

// They refuse what the server does not implement. Stop strings are left to the caller.
absl::StatusOr<v1::GenerateRequest> ToCall(const Model& model,
                                           const gateway::GenerateRequest& request);
absl::StatusOr<v1::ExecuteRequest> ToCall(const Model& model, const gateway::EmbedRequest& request);

}  // namespace kernelwire
