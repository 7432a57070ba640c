// The validate and info commands.

#include <cstdint>
#include <map>
#include <string>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "client/cli/commands.h"
#include "client/cli/print.h"
#include "client/cpp/client.h"
#include "formats/graphs/graph_file.h"
#include "graph/ir/graph.h"

namespace kernelwire::cli {
namespace {

using client::Client;

std::string Mebibytes(int64_t bytes) {
  return absl::StrFormat("%.1f MiB", static_cast<double>(bytes) / (1 << 20));
}

}  // namespace

absl::Status Validate(const Arguments& arguments) {
  ABSL_ASSIGN_OR_RETURN(const v1::Graph proto, ReadGraphFile(arguments.graph_path));
  ABSL_ASSIGN_OR_RETURN(const Graph graph, Graph::Create(proto));
  absl::PrintF("valid graph %s\n", graph.id());
  for (const TensorId input : graph.inputs()) PrintTensor("input", graph.descriptor(input));
  for (const TensorId output : graph.outputs()) PrintTensor("output", graph.descriptor(output));
  return absl::OkStatus();
}

absl::Status Info(const Arguments& arguments) {
  ABSL_ASSIGN_OR_RETURN(const Client client,
                        Client::Connect(arguments.server, arguments.client_options));
  ABSL_ASSIGN_OR_RETURN(const v1::GetServerInfoResponse info, client.GetServerInfo());
  if (arguments.json) return PrintJson(info);

  const auto& device = info.device();
  const auto& memory = info.memory();
  const auto& cache = info.plan_cache();
  const auto& pool = info.stream_pool();
  const int chip = device.compute_capability();
  absl::PrintF("version      %s\n", info.version());
  absl::PrintF("device       %s: %s%s, %s\n", device.kind(), device.name(),
               chip == 0 ? "" : absl::StrCat(", sm_", chip), Mebibytes(device.memory_bytes()));
  absl::PrintF("memory       %s used of %s reserved, in %d system allocations\n",
               Mebibytes(memory.used_bytes()), Mebibytes(memory.reserved_bytes()),
               memory.system_allocations());
  absl::PrintF("resident     %d tensors, %s, %d leases\n", memory.resident_tensors(),
               Mebibytes(memory.resident_bytes()), memory.leases());
  absl::PrintF("plan cache   %d plans, %s; %d hits, %d misses, %d evictions\n", cache.plans(),
               Mebibytes(cache.size_bytes()), cache.hits(), cache.misses(), cache.evictions());
  absl::PrintF("stream pool  %d of %d slots busy (peak %d), %d calls queued\n", pool.busy_slots(),
               pool.slots(), pool.peak_busy_slots(), pool.queued_calls());
  absl::PrintF("replay       %d graphs; %d captures, %d hits, %d evictions\n",
               info.replay().graphs(), info.replay().captures(), info.replay().hits(),
               info.replay().evictions());
  if (!info.tenant().empty()) absl::PrintF("tenant       %s\n", info.tenant());
  for (const std::string& model : info.models()) absl::PrintF("model        %s\n", model);
  const std::map<std::string, int64_t> limits(info.limits().begin(), info.limits().end());
  for (const auto& [flag, value] : limits) absl::PrintF("limit        --%s=%d\n", flag, value);
  return absl::OkStatus();
}

}  // namespace kernelwire::cli
