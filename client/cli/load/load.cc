// The load command: prepares the workloads, sweeps the load, and writes what it measured.

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "client/cli/commands.h"
#include "client/cli/load/results.h"
#include "client/cli/load/scenario.h"
#include "client/cli/load/sweep.h"
#include "client/cli/load/workload.h"
#include "client/cli/run/outputs.h"
#include "client/cpp/client.h"
#include "client/cpp/internal/connection.h"
#include "formats/tensors/files.h"

namespace kernelwire::cli {
namespace load {
namespace {

constexpr absl::Duration kDefaultTimeout = absl::Seconds(10);
constexpr absl::Duration kDefaultGenerateTimeout = absl::Minutes(5);
constexpr absl::Duration kLongestTimeout = absl::Hours(1);
constexpr absl::Duration kLeastSetupTimeout = absl::Minutes(1);

// --timeout is for the measured calls. It may be far too short for an upload or a compile.
client::ClientOptions SetupOptions(client::ClientOptions options, absl::Duration timeout) {
  options.connect_timeout = client::ClientOptions().connect_timeout;
  options.call_timeout = std::max(timeout, kLeastSetupTimeout);
  options.low_latency = true;  // The thread that takes a reply also reads it from the socket.
  return options;
}

absl::Duration TimeoutOf(const Arguments& arguments) {
  const absl::Duration given = arguments.client_options.call_timeout;
  if (given != absl::InfiniteDuration()) return std::min(given, kLongestTimeout);
  return arguments.load.generate ? kDefaultGenerateTimeout : kDefaultTimeout;
}

absl::Status WriteResults(const Results& results, const Options& options) {
  absl::Status status;
  if (!options.report.empty()) status = ReplaceFile(options.report, absl::Cord(ToJson(results)));
  if (!options.plot.empty()) status.Update(ReplaceFile(options.plot, absl::Cord(ToSvg(results))));
  absl::PrintF("%s", ToTable(results));
  std::fflush(stdout);  // Closing the lease may take a while yet.
  return status;
}

absl::Status CheckAnswers(const Results& results) {
  Tally total;
  for (const StepResult& step : results.steps) total.Merge(step.total);
  const int64_t wrong = total.failed_with(kWrongAnswer);
  if (wrong == 0) return absl::OkStatus();
  return absl::DataLossError(
      absl::StrCat(wrong, " of ", total.checked, " checked answers were wrong"));
}

absl::Status Run(const Arguments& arguments) {
  const Options& options = arguments.load;
  for (const std::string& path : {options.report, options.plot}) {
    if (!path.empty()) ABSL_RETURN_IF_ERROR(CheckWritable(path));
  }
  ABSL_ASSIGN_OR_RETURN(const std::vector<WorkloadSpec> mix, ReadScenario(arguments));

  const absl::Duration timeout = TimeoutOf(arguments);
  const client::ClientOptions setup = SetupOptions(arguments.client_options, timeout);
  ABSL_ASSIGN_OR_RETURN(const auto setup_client, client::Client::Connect(arguments.server, setup));
  ABSL_ASSIGN_OR_RETURN(const v1::GetServerInfoResponse info, setup_client.GetServerInfo());
  Results results{.server = arguments.server,
                  .device = info.device().name(),
                  .connections = options.connections,
                  .streams = options.streams,
                  .generates = options.generate};
  ABSL_ASSIGN_OR_RETURN(const auto endpoint, client::Endpoint::Create(arguments.server, setup));
  client::Connection connection(endpoint, setup);

  std::vector<Workload> workloads;
  for (const WorkloadSpec& spec : mix) {
    ABSL_ASSIGN_OR_RETURN(workloads.emplace_back(), options.generate
                                                        ? PreparePrompts(arguments, setup_client)
                                                        : Prepare(spec, options, connection));
    results.workloads.push_back(workloads.back().name);
  }
  results.title = workloads.size() == 1 ? workloads[0].name
                                        : std::filesystem::path(options.scenario).stem().string();

  // A connection that cannot be made shows in the calls that fail on it.
  std::vector<std::unique_ptr<client::Stub>> stubs;
  std::vector<Channel> channels;
  const auto connect_deadline = absl::ToChronoTime(absl::Now() + setup.connect_timeout);
  while (std::ssize(channels) < options.connections) {
    const std::shared_ptr<grpc::Channel> opened = endpoint.OpenChannel();
    opened->WaitForConnected(connect_deadline);
    stubs.push_back(v1::KernelService::NewStub(opened));
    channels.push_back({*stubs.back(), connection.transport()});
  }

  absl::Status swept = Sweep(options, timeout, workloads, channels, results);
  results.stopped_because = swept.message();
  ABSL_RETURN_IF_ERROR(WriteResults(results, options));
  ABSL_RETURN_IF_ERROR(CheckAnswers(results));
  return swept;
}

}  // namespace
}  // namespace load

absl::Status Load(const Arguments& arguments) { return load::Run(arguments); }

}  // namespace kernelwire::cli
