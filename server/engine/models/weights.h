#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "formats/tensors/safetensors.h"
#include "kernelwire/v1/model.pb.h"
#include "server/device/resident_tensor.h"
#include "server/plan/bound_plan.h"

namespace kernelwire {

// Of a weights file, by name.
using WeightEntries = std::map<std::string, StoredTensor>;

// Gives the next bytes of a weight.
using ReadChunk = absl::FunctionRef<absl::StatusOr<absl::Cord>(int64_t size_bytes)>;
// Gives a tensor its memory, and fills that.
using Uploader = absl::FunctionRef<absl::StatusOr<std::shared_ptr<const ResidentTensor>>(
    ResidentTensor, ReadChunk)>;

// Fixes a saved model's weights to its plan, and checks the bytes that it uploads against the
// model's checksums. `entries` has each one that the weights name.
absl::StatusOr<std::shared_ptr<const BoundPlan>> BindWeights(NamedPlan named,
                                                             const v1::SavedModel& saved,
                                                             const WeightEntries& entries,
                                                             Uploader upload);

}  // namespace kernelwire
