// The `kernelwire` command. It exits with 0, with 1 on a failure, or with 2 on a bad command line.

#include <iostream>
#include <vector>

#include "absl/log/globals.h"
#include "absl/log/initialize.h"
#include "absl/status/statusor.h"
#include "client/cli/arguments.h"
#include "client/cli/commands.h"
#include "client/cli/interrupts.h"
#include "graph/validate/fault.h"
#include "openssl/crypto.h"

namespace kernelwire::cli {
namespace {

std::vector<Command> Commands() {
  return {
      {.name = "validate",
       .takes_graph = true,
       .summary = "Checks a graph, without a server, and lists every fault.",
       .example = "graph.json",
       .run = Validate},
      {.name = "explain",
       .takes_graph = true,
       .connects = true,
       .options = {"model", "size", "json"},
       .summary = "Shows which kernels a server would run for a graph, and why.",
       .example = "graph.json --size tokens=16",
       .run = Explain},
      {.name = "run",
       .takes_graph = true,
       .connects = true,
       .options = {"model", "input", "scalar", "size", "output", "convert", "timings"},
       .summary = "Runs a graph or a saved model once, on .npy or .safetensors files.",
       .example = "graph.json --input x.npy --input weights.safetensors --output y.npy",
       .run = Run},
      {.name = "load",
       .takes_graph = true,
       .connects = true,
       .options = {"model", "input", "scalar", "size", "convert"},
       .takes_load_options = true,
       .summary = "Measures a server's latency and throughput under load, and checks its answers.",
       .example = "graph.json --size tokens=16 --resident w --rate 1000,2000,4000 --plot load.svg",
       .run = Load},
      {.name = "info",
       .takes_graph = false,
       .connects = true,
       .options = {"json"},
       .summary = "Shows a server's device, memory, plan cache and limits.",
       .example = "--server 127.0.0.1:50051",
       .run = Info},
  };
}

void PrintError(const absl::Status& error) {
  const std::vector<Fault> faults = FaultsOf(error);
  if (faults.empty()) std::cerr << "kernelwire: " << error.message() << "\n";
  for (const Fault& fault : faults) {
    std::cerr << "kernelwire: " << fault.message << " [" << NameOf(fault.reason)
              << (fault.field.empty() ? "" : " at ") << fault.field << "]\n";
  }
}

int Main(int argc, char** argv) {
  // gRPC's threads may outlive main, so OpenSSL must not free its state at the exit.
  OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, nullptr);
  // gRPC's log would only repeat our errors.
  absl::SetStderrThreshold(absl::LogSeverity::kFatal);
  absl::InitializeLog();

  const std::vector<Command> commands = Commands();
  const absl::StatusOr<Arguments> arguments = ParseArguments(commands, argc, argv);
  if (!arguments.ok()) {
    PrintError(arguments.status());
    std::cerr << "\n" << Help(commands);
    return 2;
  }
  if (arguments->version) {
    std::cout << "kernelwire " KERNELWIRE_VERSION "\n";
  } else if (arguments->help) {
    std::cout << (arguments->command ? Help(*arguments->command) : Help(commands));
  } else {
    HandleInterrupts();
    const absl::Status status = arguments->command->run(*arguments);
    DeferInterrupts();  // The error that an interrupt causes is not worth showing.
    if (!status.ok()) {
      PrintError(status);
      return 1;
    }
  }
  return std::cout.flush() ? 0 : 1;
}

}  // namespace
}  // namespace kernelwire::cli

int main(int argc, char** argv) { return kernelwire::cli::Main(argc, argv); }
