#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "inference/inference.pb.h"
#include "kernelwire/v1/service.pb.h"
#include "server/engine/models/model_repository.h"

// The Open Inference Protocol's messages, in terms of the engine's.

namespace kernelwire {

inline constexpr std::string_view kModelVersion = "1";

// The model, if it has that version and the protocol can express its inputs and outputs.
absl::StatusOr<std::shared_ptr<const Model>> FindInferenceModel(const ModelRepository& models,
                                                                std::string_view name,
                                                                std::string_view version);

// For a model that FindInferenceModel gave.
inference::ModelMetadataResponse MetadataOf(const Model& model);
inference::ModelConfig ConfigOf(const Model& model);

// One call, from its request to its response.
class Inference {
 public:
  // Takes the request's payloads.
  absl::StatusOr<v1::ExecuteRequest> ToCall(const ModelRepository& models,
                                            inference::ModelInferRequest& request);
  // Adds the outputs that were asked for.
  void SetResult(const v1::ExecuteResponse& result);

  // From ToCall on it has the request's id, even if that failed.
  inference::ModelInferResponse& response() { return response_; }

 private:
  absl::Status ChooseOutputs(const Model& model, const inference::ModelInferRequest& request);

  inference::ModelInferResponse response_;
  // For each output of the response, its index among the model's, and so among the result's.
  std::vector<int> chosen_outputs_;
};

}  // namespace kernelwire
