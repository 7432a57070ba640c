#pragma once

#include <vector>

#include "kernelwire/v1/service.pb.h"
#include "server/engine/models/model.h"

namespace kernelwire {

// Calls with zeros for inputs and valid sizes, smallest first. Running them plans the variants that
// small calls need, loads their kernels and grows the pools. None if the model updates state.
std::vector<v1::ExecuteRequest> WarmUpCalls(const Model& model);

}  // namespace kernelwire
