// The explain command. It asks a server for its plan or, with --target, runs the planner itself.

#include "server/plan/explain.h"

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "client/cli/commands.h"
#include "client/cli/print.h"
#include "client/cpp/client.h"
#include "formats/graphs/graph_file.h"
#include "formats/graphs/json_message.h"
#include "formats/graphs/text.h"
#include "graph/ir/graph.h"
#include "graph/ir/sizes.h"
#include "kernelwire/v1/model.pb.h"
#include "server/device/named_devices.h"
#include "server/plan/plan.h"

namespace kernelwire::cli {
namespace {

// Without --all. A model has hundreds of weights among its inputs.
constexpr int kMaxListedTensors = 8;

// What a server with default flags would answer on the target.
absl::StatusOr<v1::CompileResponse> PlanHere(const Graph& graph, const Arguments& arguments) {
  SizeSolver solver(graph);
  for (const auto& [name, size] : arguments.sizes) {
    ABSL_RETURN_IF_ERROR(solver.SetSize(name, size, "--size"));
  }
  ABSL_ASSIGN_OR_RETURN(const std::vector<int64_t> sizes, solver.Solve(/*default_to_maxima=*/true));
  ABSL_ASSIGN_OR_RETURN(const std::shared_ptr<const Plan> plan,
                        Plan::Compile(graph, NamedDevices().at(arguments.target)));
  ABSL_ASSIGN_OR_RETURN(const std::shared_ptr<const Variant> variant,
                        plan->GetOrPlanVariant(graph, sizes));

  v1::CompileResponse compiled;
  compiled.set_graph_id(graph.id());
  for (const TensorId input : graph.inputs()) *compiled.add_inputs() = graph.descriptor(input);
  for (const TensorId output : graph.outputs()) *compiled.add_outputs() = graph.descriptor(output);
  *compiled.mutable_explanation() = kernelwire::Explain(graph, *variant);
  return compiled;
}

// From a graph file, or from a saved model's folder.
absl::StatusOr<v1::Graph> ReadGraph(const std::filesystem::path& path) {
  std::error_code ignored;
  if (!std::filesystem::is_directory(path, ignored)) return ReadGraphFile(path);
  const std::filesystem::path file = path / "model.json";
  ABSL_ASSIGN_OR_RETURN(const std::string text, ReadTextFile(file));
  v1::SavedModel saved;
  if (const absl::Status status = ParseJsonMessage(text, saved); !status.ok()) {
    return absl::InvalidArgumentError(absl::StrCat(file.string(), ":", status.message()));
  }
  return saved.graph();
}

absl::StatusOr<v1::CompileResponse> Compile(const Arguments& arguments) {
  v1::Graph proto;
  if (arguments.model.empty()) {
    ABSL_ASSIGN_OR_RETURN(proto, ReadGraph(arguments.graph_path));
    // Even with a server, which may cut its list of faults short.
    ABSL_ASSIGN_OR_RETURN(const Graph graph, Graph::Create(proto));
    if (!arguments.target.empty()) return PlanHere(graph, arguments);
  }
  ABSL_ASSIGN_OR_RETURN(const client::Client client,
                        client::Client::Connect(arguments.server, arguments.client_options));
  ABSL_ASSIGN_OR_RETURN(const client::Plan plan,
                        arguments.model.empty()
                            ? client.Compile(std::move(proto), arguments.sizes)
                            : client.GetModel(arguments.model, arguments.sizes));
  return plan.compiled();
}

void PrintTensors(std::string_view role,
                  const google::protobuf::RepeatedPtrField<v1::Tensor>& tensors, bool all) {
  const int listed =
      all || tensors.size() <= kMaxListedTensors + 1 ? tensors.size() : kMaxListedTensors;
  for (int i = 0; i < listed; ++i) PrintTensor(role, tensors[i]);
  if (listed < tensors.size()) absl::PrintF(" ...   %d more %ss\n", tensors.size() - listed, role);
}

void PrintSteps(const v1::Explanation& explanation) {
  for (int number = 0; const v1::Explanation::Step& step : explanation.steps()) {
    absl::PrintF("%3d. %s: %s\n", ++number, step.kernel(), absl::StrJoin(step.nodes(), ", "));
    for (const std::string& note : step.notes()) absl::PrintF("       %s\n", note);
  }
}

}  // namespace

std::vector<std::string> ExplainTargets() {
  std::vector<std::string> names;
  for (const auto& [name, device] : NamedDevices()) names.push_back(name);
  return names;
}

absl::Status Explain(const Arguments& arguments) {
  ABSL_ASSIGN_OR_RETURN(const v1::CompileResponse compiled, Compile(arguments));
  if (arguments.json) return PrintJson(compiled);

  const std::string cache = compiled.cache_hit() ? "cache hit" : "cache miss";
  absl::PrintF("graph %s (%s)\n", compiled.graph_id(),
               arguments.target.empty() ? cache : "for " + arguments.target);
  PrintTensors("input", compiled.inputs(), arguments.all);
  PrintTensors("output", compiled.outputs(), arguments.all);
  absl::PrintF("\n");
  const v1::Explanation& explanation = compiled.explanation();
  if (arguments.all) {
    PrintSteps(explanation);
  } else {
    absl::PrintF("%s", explanation.summary());
  }
  absl::PrintF("\nworkspace: %d bytes\n", explanation.workspace_bytes());
  return absl::OkStatus();
}

}  // namespace kernelwire::cli
