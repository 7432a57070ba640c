// The commands that run nothing: validate, explain and info.

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "client/cli/commands.h"
#include "client/cpp/client.h"
#include "formats/graphs/graph_file.h"
#include "google/protobuf/json/json.h"
#include "graph/ir/data_type.h"
#include "graph/ir/graph.h"

namespace kernelwire::cli {
namespace {

using client::Client;

// `input  x: float16 [tokens<=512, 8]`.
void PrintTensor(std::string_view role, const v1::Tensor& tensor) {
  std::vector<std::string> dims;
  for (int i = 0; i < tensor.dims_size(); ++i) {
    const bool is_named = i < tensor.dim_names_size() && !tensor.dim_names(i).empty();
    dims.push_back(absl::StrCat(is_named ? tensor.dim_names(i) + "<=" : "", tensor.dims(i)));
  }
  absl::PrintF("%-7s%s: %v [%s]\n", tensor.is_runtime_value() ? "scalar" : role,
               tensor.name().empty() ? absl::StrCat("uid ", tensor.uid()) : tensor.name(),
               FromProto(tensor.data_type()), absl::StrJoin(dims, ", "));
}

absl::Status PrintJson(const google::protobuf::Message& message) {
  google::protobuf::json::PrintOptions options;
  options.add_whitespace = true;
  options.always_print_fields_with_no_presence = true;
  options.preserve_proto_field_names = true;
  std::string json;
  ABSL_RETURN_IF_ERROR(google::protobuf::json::MessageToJsonString(message, &json, options));
  absl::PrintF("%s", json);
  return absl::OkStatus();
}

std::string Mebibytes(int64_t bytes) {
  return absl::StrFormat("%.1f MiB", static_cast<double>(bytes) / (1 << 20));
}

absl::StatusOr<client::Plan> CompileGraphOrFindModel(const Arguments& arguments) {
  v1::Graph proto;
  if (arguments.model.empty()) {
    ABSL_ASSIGN_OR_RETURN(proto, ReadGraphFile(arguments.graph_path));
    // A server may cut its list of faults short.
    ABSL_RETURN_IF_ERROR(Graph::Create(proto).status());
  }
  ABSL_ASSIGN_OR_RETURN(const Client client,
                        Client::Connect(arguments.server, arguments.client_options));
  return arguments.model.empty() ? client.Compile(std::move(proto), arguments.sizes)
                                 : client.GetModel(arguments.model, arguments.sizes);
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

absl::Status Explain(const Arguments& arguments) {
  ABSL_ASSIGN_OR_RETURN(const client::Plan plan, CompileGraphOrFindModel(arguments));
  const v1::CompileResponse& compiled = plan.compiled();
  if (arguments.json) return PrintJson(compiled);

  absl::PrintF("graph %s (cache %s)\n", plan.graph_id(), compiled.cache_hit() ? "hit" : "miss");
  for (const v1::Tensor& input : compiled.inputs()) PrintTensor("input", input);
  for (const v1::Tensor& output : compiled.outputs()) PrintTensor("output", output);
  absl::PrintF("\n");
  for (int number = 0; const v1::Explanation::Step& step : compiled.explanation().steps()) {
    absl::PrintF("%3d. %s: %s\n", ++number, step.kernel(), absl::StrJoin(step.nodes(), ", "));
    for (const std::string& note : step.notes()) absl::PrintF("       %s\n", note);
  }
  absl::PrintF("\nworkspace: %d bytes\n", compiled.explanation().workspace_bytes());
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
