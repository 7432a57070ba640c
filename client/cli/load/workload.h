#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/cli/load/answer.h"
#include "client/cli/load/options.h"
#include "client/cli/load/scenario.h"
#include "kernelwire/v1/service.pb.h"

namespace kernelwire::client {
class Connection;
}

namespace kernelwire::cli::load {

// One kind of call, ready to be sent any number of times.
struct Workload {
  // Variants differ in their random inline inputs, so an answer that reaches the wrong caller
  // shows. Each has its own copy of the resident tensors that a call writes, so they can overlap.
  struct Variant {
    v1::ExecuteStreamRequest request;
    Answer answer;
  };

  std::string name;  // "matmul tokens=16".
  double weight = 1;
  std::vector<Variant> variants;
};

// Uploads and binds what is to be resident, under the connection's lease, and learns the answers.
absl::StatusOr<Workload> Prepare(const WorkloadSpec& spec, const Options& options,
                                 client::Connection& connection);

}  // namespace kernelwire::cli::load
