#include "server/app/serve.h"

#include <atomic>
#include <cstdlib>
#include <iostream>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/log/initialize.h"
#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "openssl/crypto.h"
#include "server/app/flags.h"
#include "server/app/lifecycle.h"
#include "server/engine/engine.h"
#include "server/rpc/server.h"
#include "server/telemetry/log.h"
#include "server/telemetry/monitor.h"

namespace kernelwire {
namespace {

// With these off, the thread that waits on a completion queue reads the socket itself, which saves
// several thread wake-ups on every call.
constexpr const char* kGrpcExperiments =
    "-event_engine_client,-event_engine_listener,-event_engine_for_all_other_endpoints,"
    "-event_engine_dns";

absl::Status Run(Log& log, Device* device) {
  const std::atomic<bool>& stopping = CatchStopSignals();
  ABSL_ASSIGN_OR_RETURN(const Server::Options server_options, ServerOptionsFromFlags());
  ABSL_ASSIGN_OR_RETURN(const std::optional<Address> metrics_address, MetricsAddressFromFlags());
  Monitor monitor;
  if (metrics_address) {
    const std::optional<int> port = monitor.Listen(metrics_address->host, metrics_address->port);
    if (!port) return metrics_address->CannotListenError();
    std::cout << "metrics on " + Address{metrics_address->host, *port}.ToString() + "\n"
              << std::flush;
  }
  std::unique_ptr<Device> opened;
  if (device == nullptr) {
    ABSL_ASSIGN_OR_RETURN(opened, OpenDeviceFromFlags());
    device = opened.get();
  }
  ABSL_ASSIGN_OR_RETURN(Engine::Options engine_options, EngineOptionsFromFlags(device->info()));
  ABSL_ASSIGN_OR_RETURN(const std::unique_ptr<Engine> engine,
                        Engine::Create(*device, std::move(engine_options)));
  ABSL_RETURN_IF_ERROR(engine->LoadModels(stopping));
  if (stopping) return absl::OkStatus();  // Some models may be missing, so it must not serve.
  ABSL_ASSIGN_OR_RETURN(const std::unique_ptr<Server> server,
                        Server::Start(*engine, log, server_options));
  monitor.SetCallbacks(Monitor::Callbacks{.is_ready = [&server] { return server->serving(); },
                                          .metrics = [&server] { return server->Metrics(); }});
  const absl::Cleanup detach_monitor = [&monitor] { monitor.SetCallbacks(std::nullopt); };
  std::cout << "listening on " + server->address().ToString() + "\n" << std::flush;

  const absl::Status stopped = RunUntilStopped(*engine, stopping, ShutdownTimesFromFlags(),
                                               [&server] { server->ReportNotServing(); });
  if (stopped.ok()) return stopped;
  LOG(ERROR) << stopped.message();
  std::_Exit(EXIT_FAILURE);  // A kernel cannot be interrupted, and destructors would wait for it.
}

}  // namespace

int Serve(int argc, char** argv, Device* device) {
  setenv("GRPC_EXPERIMENTS", kGrpcExperiments, /*overwrite=*/0);
  // gRPC's threads may outlive main, so OpenSSL must not free its state at the exit.
  OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, nullptr);
  if (const absl::Status parsed = ParseFlags(argc, argv); !parsed.ok()) {
    std::cerr << "kernelwire-server: " << parsed.message() << '\n';
    return EXIT_FAILURE;
  }
  absl::InitializeLog();
  Log log(LogLevelFromFlags());

  const absl::Status status = Run(log, device);
  if (status.ok()) return EXIT_SUCCESS;
  LOG(ERROR) << status.message();
  return EXIT_FAILURE;
}

}  // namespace kernelwire
