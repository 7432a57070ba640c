// The run command. A graph's tensors are made resident, so none is too large for a message. A saved
// model's travel with the call, so that any replica can take it and batch it.

#include <cstdint>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/time/time.h"
#include "base/element.h"
#include "client/cli/commands.h"
#include "client/cli/interrupts.h"
#include "client/cli/run/inputs.h"
#include "client/cli/run/outputs.h"
#include "client/cli/signature.h"
#include "client/cpp/client.h"
#include "formats/errors.h"
#include "formats/graphs/graph_file.h"
#include "formats/tensors/arrays.h"
#include "graph/ir/graph.h"
#include "graph/ir/sizes.h"
#include "graph/validate/topology.h"

namespace kernelwire::cli {
namespace {

using client::Client;
using client::ResidentTensor;

absl::StatusOr<std::vector<int64_t>> SolveSizes(const Graph& graph, const Arguments& arguments,
                                                const std::map<TensorId, HostTensor>& inputs) {
  SizeSolver solver(graph);
  for (const auto& [name, size] : arguments.sizes) {
    ABSL_RETURN_IF_ERROR(solver.SetSize(name, size, "--size"));
  }
  for (const auto& [input, tensor] : inputs) {
    ABSL_RETURN_IF_ERROR(solver.Observe(input, tensor.dims, "--input"));
  }
  return solver.Solve();
}

void AddScalar(int64_t uid, const HostTensor& scalar, client::Bindings& bindings) {
  const std::string bytes(scalar.bytes);
  if (IsFloat(scalar.type)) {
    bindings.AddFloat(uid, LoadElement<double>(bytes.data(), scalar.type, 0));
  } else {
    bindings.AddInteger(uid, LoadElement<int64_t>(bytes.data(), scalar.type, 0));
  }
}

// One call of a graph, which takes and gives row-major tensors whatever strides the graph declares.
class Call {
 public:
  Call(const Client& client, const Graph& graph, std::vector<int64_t> sizes)
      : client_(client), graph_(graph), sizes_(std::move(sizes)) {}

  absl::Status AddInput(TensorId input, const HostTensor& tensor) {
    const TensorInfo& info = graph_.tensors()[input];
    if (info.is_runtime_value) {
      AddScalar(graph_.descriptor(input).uid(), tensor, bindings_);
      return absl::OkStatus();
    }
    ABSL_RETURN_IF_ERROR(Allocate(input));
    const absl::StatusOr<absl::Cord> bytes =
        info.has_declared_strides ? ToStrided(tensor, Evaluate(info.strides)) : tensor.bytes;
    if (!bytes.ok()) return About("input " + graph_.TensorLabel(input), bytes.status());
    return storage_.at(input).Write(0, *bytes);
  }

  absl::StatusOr<client::Result> Execute(v1::Graph proto) {
    std::map<std::string, int64_t> named_sizes;
    for (size_t i = 0; i < sizes_.size(); ++i) {
      named_sizes[graph_.symbol_names()[i]] = sizes_[i];
      bindings_.SetSize(graph_.symbol_names()[i], sizes_[i]);
    }
    ABSL_ASSIGN_OR_RETURN(const client::Plan plan, client_.Compile(std::move(proto), named_sizes));
    for (const TensorId output : graph_.outputs()) ABSL_RETURN_IF_ERROR(Allocate(output));
    return plan.Execute(bindings_.ReturnTimings());
  }

  // An output, or an input that the graph updated.
  absl::StatusOr<HostTensor> Fetch(TensorId id) const {
    const TensorInfo& info = graph_.tensors()[id];
    ABSL_ASSIGN_OR_RETURN(HostTensor tensor, storage_.at(id).Download());
    tensor.dims = Evaluate(info.dims);
    return info.has_declared_strides ? ToContiguous(tensor, Evaluate(info.strides)) : tensor;
  }

 private:
  absl::Status Allocate(TensorId id) {
    const TensorInfo& info = graph_.tensors()[id];
    const std::vector<int64_t> dims = Evaluate(info.dims);
    const std::vector<int64_t> strides = Evaluate(info.strides);
    ABSL_ASSIGN_OR_RETURN(ResidentTensor storage,
                          client_.Allocate(info.type, {SpanOf(dims, strides)}));
    bindings_.Add(graph_.descriptor(id).uid(), storage.View(dims, strides));
    storage_.emplace(id, std::move(storage));
    return absl::OkStatus();
  }

  std::vector<int64_t> Evaluate(const Dims& dims) const {
    std::vector<int64_t> values;
    for (const Dim& dim : dims) values.push_back(dim.Evaluate(sizes_));
    return values;
  }

  const Client& client_;
  const Graph& graph_;
  const std::vector<int64_t> sizes_;
  std::map<TensorId, ResidentTensor> storage_;
  client::Bindings bindings_;
};

void PrintTimings(const client::Result& result) {
  const v1::Timings timings = result.timings.value_or(v1::Timings());
  absl::PrintF("timings: queue %v, copy %v, device %v, batch of %d\n",
               absl::Nanoseconds(timings.queue_ns()), absl::Nanoseconds(timings.copy_ns()),
               absl::Nanoseconds(timings.device_ns()), timings.batched_calls());
}

// Prints the outputs and writes the files.
absl::Status Deliver(const Signature& signature, const OutputFiles& files,
                     absl::FunctionRef<absl::StatusOr<HostTensor>(TensorId)> fetch) {
  std::map<TensorId, HostTensor> results;
  for (const TensorId output : signature.outputs()) {
    ABSL_ASSIGN_OR_RETURN(results[output], fetch(output));
    absl::PrintF("%s\n", Summarize(NameOf(signature, output), results[output]));
  }
  for (const auto& [path, ids] : files) {
    for (const TensorId id : ids) {
      if (results.contains(id)) continue;
      ABSL_ASSIGN_OR_RETURN(results[id], fetch(id));
    }
  }
  DeferInterrupts();  // So that the files are all old or all new.
  for (const auto& [path, ids] : files) {
    std::map<std::string, HostTensor> tensors;
    for (const TensorId id : ids) tensors.emplace(NameOf(signature, id), results[id]);
    ABSL_RETURN_IF_ERROR(WriteOutputFile(path, std::move(tensors)));
  }
  return absl::OkStatus();
}

absl::Status RunGraph(const Arguments& arguments) {
  ABSL_ASSIGN_OR_RETURN(v1::Graph proto, ReadGraphFile(arguments.graph_path));
  ABSL_ASSIGN_OR_RETURN(const Graph graph, Graph::Create(proto));
  const Signature signature(graph);
  ABSL_ASSIGN_OR_RETURN(const OutputFiles files, PlanOutputFiles(signature, arguments));
  ABSL_ASSIGN_OR_RETURN(const auto inputs, ReadInputs(signature, arguments));
  ABSL_ASSIGN_OR_RETURN(std::vector<int64_t> sizes, SolveSizes(graph, arguments, inputs));

  ABSL_ASSIGN_OR_RETURN(const Client client,
                        Client::Connect(arguments.server, arguments.client_options));
  Call call(client, graph, std::move(sizes));
  for (const auto& [input, tensor] : inputs) ABSL_RETURN_IF_ERROR(call.AddInput(input, tensor));
  ABSL_ASSIGN_OR_RETURN(const client::Result result, call.Execute(std::move(proto)));
  ABSL_RETURN_IF_ERROR(Deliver(signature, files, [&](TensorId id) { return call.Fetch(id); }));
  if (arguments.timings) PrintTimings(result);
  return absl::OkStatus();
}

absl::Status RunModel(const Arguments& arguments) {
  ABSL_ASSIGN_OR_RETURN(const Client client,
                        Client::Connect(arguments.server, arguments.client_options));
  ABSL_ASSIGN_OR_RETURN(const client::Plan model, client.GetModel(arguments.model));
  const Signature signature(model.compiled());
  ABSL_ASSIGN_OR_RETURN(const OutputFiles files, PlanOutputFiles(signature, arguments));
  ABSL_ASSIGN_OR_RETURN(const auto inputs, ReadInputs(signature, arguments));

  client::Bindings bindings;
  for (const auto& [name, size] : arguments.sizes) bindings.SetSize(name, size);
  for (const auto& [input, tensor] : inputs) {
    const v1::Tensor& descriptor = signature.descriptor(input);
    if (descriptor.is_runtime_value()) {
      AddScalar(descriptor.uid(), tensor, bindings);
      continue;
    }
    ABSL_ASSIGN_OR_RETURN(const HostTensor laid_out, LayOut(tensor, descriptor));
    bindings.Add(descriptor.uid(), laid_out);
  }
  ABSL_ASSIGN_OR_RETURN(const client::Result result, model.Execute(bindings.ReturnTimings()));
  const auto fetch = [&](TensorId id) -> absl::StatusOr<HostTensor> {
    const v1::Tensor& descriptor = signature.descriptor(id);
    const auto output = descriptor.name().empty() ? result.outputs.find(descriptor.uid())
                                                  : result.outputs.find(descriptor.name());
    if (output == result.outputs.end()) {
      return absl::InternalError("the reply lacks output " + LabelOf(descriptor));
    }
    return descriptor.strides().empty() ? output->second
                                        : ToContiguous(output->second, descriptor.strides());
  };
  ABSL_RETURN_IF_ERROR(Deliver(signature, files, fetch));
  if (arguments.timings) PrintTimings(result);
  return absl::OkStatus();
}

}  // namespace

absl::Status Run(const Arguments& arguments) {
  return arguments.model.empty() ? RunGraph(arguments) : RunModel(arguments);
}

}  // namespace kernelwire::cli
