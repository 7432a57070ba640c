#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/cli/load/options.h"
#include "client/cpp/options.h"
#include "kernelwire/v1/generation.pb.h"

namespace kernelwire::cli {

// What the command line says. The help text in arguments.cc describes each field.
struct Arguments {
  absl::Status (*command)(const Arguments& arguments) = nullptr;
  std::string help;  // Without a command: what --help or --version prints.

  std::string graph_path;
  std::string model;  // Instead of a graph.
  std::string server = "127.0.0.1:50051";
  client::ClientOptions client_options;
  std::string target;  // Instead of a server.
  std::map<std::string, int64_t> sizes;
  std::vector<std::string> inputs;
  std::map<std::string, std::string> scalars;
  std::vector<std::string> outputs;
  bool convert = false;
  bool timings = false;
  bool all = false;
  bool json = false;
  v1::GenerateRequest generation;
  load::Options load;
};

// `words` follow the program's name.
absl::StatusOr<Arguments> ParseCommandLine(std::vector<std::string> words);
// `words` follow the line's weight.
absl::StatusOr<Arguments> ParseScenarioLine(const std::vector<std::string>& words);

}  // namespace kernelwire::cli
