#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "gateway/gateway.pb.h"
#include "kernelwire/v1/generation.pb.h"
#include "server/engine/models/model.h"

// The gateway's messages, in terms of the engine's.

namespace kernelwire {

namespace gateway = ::vllm::grpc::engine;

// Both are for a language model.
gateway::GetModelInfoResponse InfoOf(const Model& model, const std::string& model_dir);
// Refuses what the server does not implement. Stop strings are left to the caller.
absl::StatusOr<v1::GenerateRequest> ToCall(const Model& model,
                                           const gateway::GenerateRequest& request);

}  // namespace kernelwire
