#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/cli/load/answer.h"
#include "client/cli/load/options.h"
#include "client/cli/load/prompts.h"
#include "client/cli/load/scenario.h"
#include "kernelwire/v1/service.pb.h"

namespace kernelwire::client {
class Client;
class Connection;
}  // namespace kernelwire::client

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
  std::optional<Prompts> prompts;  // Instead of variants, for --generate.
};

// Uploads and binds what is to be resident, under the connection's lease, and learns the answers.
absl::StatusOr<Workload> Prepare(const WorkloadSpec& spec, const Options& options,
                                 client::Connection& connection);

// For --generate. Tries a request, which also puts the shared prefix in the server's cache.
absl::StatusOr<Workload> PreparePrompts(const Arguments& arguments, const client::Client& client);

}  // namespace kernelwire::cli::load
