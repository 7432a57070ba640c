#pragma once

#include <map>

#include "absl/status/statusor.h"
#include "client/cli/arguments.h"
#include "client/cli/signature.h"
#include "client/cpp/host_tensor.h"

namespace kernelwire::cli {

// Reads what --input and --scalar give: a row-major tensor of the graph's type for every input
// that has no default. Run-time values have dims [1].
absl::StatusOr<std::map<TensorId, client::HostTensor>> ReadInputs(const Signature& signature,
                                                                  const Arguments& arguments);
// The same, but for only as many inputs as are given.
absl::StatusOr<std::map<TensorId, client::HostTensor>> ReadGivenInputs(const Signature& signature,
                                                                       const Arguments& arguments);
// Reads the outputs that --expect gives, in the same way.
absl::StatusOr<std::map<TensorId, client::HostTensor>> ReadExpectedOutputs(
    const Signature& signature, const Arguments& arguments);

}  // namespace kernelwire::cli
