// The `kernelwire` command. It exits with 0, with 1 on a failure, or with 2 on a bad command line.

#include <iostream>
#include <vector>

#include "absl/log/globals.h"
#include "absl/log/initialize.h"
#include "absl/status/statusor.h"
#include "client/cli/arguments.h"
#include "client/cli/interrupts.h"
#include "graph/validate/fault.h"
#include "openssl/crypto.h"

namespace kernelwire::cli {
namespace {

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

  const absl::StatusOr<Arguments> arguments = ParseCommandLine({argv + 1, argv + argc});
  if (!arguments.ok()) {
    PrintError(arguments.status());
    std::cerr << "See `kernelwire --help` and `kernelwire COMMAND --help`.\n";
    return 2;
  }
  if (!arguments->help.empty()) {
    std::cout << arguments->help;
  } else {
    HandleInterrupts();
    const absl::Status status = arguments->command(*arguments);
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
