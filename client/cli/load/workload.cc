#include "client/cli/load/workload.h"

#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <map>
#include <optional>
#include <random>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/element.h"
#include "client/cli/load/inputs.h"
#include "client/cli/run/inputs.h"
#include "client/cli/signature.h"
#include "client/cpp/client.h"
#include "client/cpp/internal/connection.h"
#include "client/cpp/internal/transfers.h"
#include "formats/errors.h"
#include "formats/graphs/graph_file.h"
#include "formats/tensors/arrays.h"
#include "graph/ir/data_type.h"
#include "graph/ir/graph.h"

namespace kernelwire::cli::load {
namespace {

using client::Idempotence;
using client::Stub;

// Makes the requests of one workload. It works with messages, not with client::Plan, because the
// senders need the wire form, and because closing the lease then frees everything in one call.
class RequestMaker {
 public:
  RequestMaker(const Signature& signature, const Inputs& inputs, client::Connection& connection,
               int64_t seed)
      : signature_(signature), inputs_(inputs), connection_(connection), random_(seed) {
    written_.insert(signature.updated().begin(), signature.updated().end());
  }

  absl::Status MakeResident(const std::vector<std::string>& names) {
    std::vector<TensorId> tensors = inputs_.ids();
    std::erase_if(tensors,
                  [&](TensorId id) { return signature_.descriptor(id).is_runtime_value(); });
    tensors.insert(tensors.end(), signature_.outputs().begin(), signature_.outputs().end());
    for (const std::string& name : names) {
      const std::optional<TensorId> id = FindAmong(signature_, tensors, name);
      if (!id) return Invalid("--resident ", name, " is not one of ", NamesOf(signature_, tensors));
      (IsOutput(*id) || written_.contains(*id) ? written_ : shared_).insert(*id);
    }
    return absl::OkStatus();
  }

  // `graph` is null for a model.
  absl::StatusOr<std::vector<v1::ExecuteRequest>> Make(const v1::Graph* graph,
                                                       const Arguments& arguments) {
    v1::ExecuteRequest common;
    for (const TensorId id : shared_) ABSL_RETURN_IF_ERROR(AddResident(id, common));
    if (graph != nullptr) {
      ABSL_RETURN_IF_ERROR(Bind(*graph, common));
    } else {
      common.set_model(arguments.model);
    }
    const auto& sizes = inputs_.unsettled_sizes();
    common.mutable_dim_sizes()->insert(sizes.begin(), sizes.end());

    std::vector<TensorId> varying;
    for (const TensorId id : inputs_.ids()) {
      if (shared_.contains(id) || written_.contains(id)) continue;
      if (inputs_.IsRandom(id)) {
        varying.push_back(id);
      } else {
        ABSL_RETURN_IF_ERROR(AddInline(id, common));
      }
    }
    const int count = varying.empty() && written_.empty() ? 1 : arguments.load.variants;
    std::vector<v1::ExecuteRequest> requests(count, common);
    for (v1::ExecuteRequest& request : requests) {
      for (const TensorId id : varying) ABSL_RETURN_IF_ERROR(AddInline(id, request));
      for (const TensorId id : written_) ABSL_RETURN_IF_ERROR(AddResident(id, request));
    }
    return requests;
  }

 private:
  bool IsOutput(TensorId id) const { return absl::c_linear_search(signature_.outputs(), id); }

  v1::Binding& NewBinding(TensorId id, v1::ExecuteRequest& request) const {
    v1::Binding& binding = *request.add_bindings();
    binding.set_uid(signature_.descriptor(id).uid());
    return binding;
  }

  absl::Status AddInline(TensorId id, v1::ExecuteRequest& request) {
    ABSL_ASSIGN_OR_RETURN(const HostTensor tensor, inputs_.Make(id, random_));
    v1::Binding& binding = NewBinding(id, request);
    if (!signature_.descriptor(id).is_runtime_value()) {
      binding.mutable_data()->mutable_dims()->Assign(tensor.dims.begin(), tensor.dims.end());
      binding.mutable_data()->set_raw(tensor.bytes);
    } else if (const std::string bytes(tensor.bytes); IsFloat(tensor.type)) {
      binding.mutable_scalar()->set_float64(LoadElement<double>(bytes.data(), tensor.type, 0));
    } else {
      binding.mutable_scalar()->set_int64(LoadElement<int64_t>(bytes.data(), tensor.type, 0));
    }
    return absl::OkStatus();
  }

  absl::Status AddResident(TensorId id, v1::ExecuteRequest& request) {
    const v1::Tensor& descriptor = signature_.descriptor(id);
    HostTensor tensor;
    if (IsOutput(id)) {
      ABSL_ASSIGN_OR_RETURN(tensor.dims, inputs_.DimsOf(id));
    } else {
      ABSL_ASSIGN_OR_RETURN(tensor, inputs_.Make(id, random_));
    }
    v1::TensorView& view = *NewBinding(id, request).mutable_resident();
    view.mutable_dims()->Assign(tensor.dims.begin(), tensor.dims.end());
    *view.mutable_strides() = descriptor.strides();

    v1::AllocateRequest storage;
    ABSL_ASSIGN_OR_RETURN(*storage.mutable_lease_id(), connection_.lease().Id());
    storage.set_data_type(descriptor.data_type());
    if (view.strides().empty()) {
      *storage.mutable_dims() = view.dims();
    } else {
      storage.add_dims(SpanOf(view.dims(), view.strides()));
    }
    client::Transport& transport = connection_.transport();
    const auto keep = [&view](const auto& made) {
      if (made.ok()) view.set_tensor_id(made->tensor().tensor_id());
      return made.status();
    };
    return IsOutput(id) ? keep(transport.Call(&Stub::Allocate, storage, Idempotence::kNone))
                        : keep(client::UploadNew(transport, storage, tensor.bytes));
  }

  // Moves the request's bindings into a bound plan, which the server never forgets as it may a
  // graph's id.
  absl::Status Bind(const v1::Graph& graph, v1::ExecuteRequest& request) {
    v1::BindRequest bind;
    ABSL_ASSIGN_OR_RETURN(*bind.mutable_lease_id(), connection_.lease().Id());
    *bind.mutable_graph() = graph;
    bind.mutable_bindings()->Swap(request.mutable_bindings());
    ABSL_ASSIGN_OR_RETURN(const v1::BindResponse bound,
                          connection_.transport().Call(&Stub::Bind, bind, Idempotence::kNone));
    request.set_bound_plan_id(bound.bound_plan_id());
    return absl::OkStatus();
  }

  const Signature& signature_;
  const Inputs& inputs_;
  client::Connection& connection_;
  std::mt19937_64 random_;
  std::set<TensorId> shared_;   // Resident, and only read.
  std::set<TensorId> written_;  // Resident, once for each variant.
};

// Makes the call twice, so that an answer which changes by itself is not blamed on the load.
absl::StatusOr<Answer> LearnAnswer(const v1::ExecuteRequest& request, const Options& options,
                                   client::Transport& transport) {
  const auto call = [&] { return transport.Call(&Stub::Execute, request, Idempotence::kNone); };
  ABSL_ASSIGN_OR_RETURN(const v1::ExecuteResponse first, call());
  Answer answer(first);
  if (options.check_percent == 0) return answer;
  ABSL_ASSIGN_OR_RETURN(const v1::ExecuteResponse second, call());
  if (const absl::Status same = answer.Check(second, options.tolerance); !same.ok()) {
    return Invalid("the same call got two different answers (", same.message(),
                   "); if that is as it should be, pass --check_percent 0");
  }
  return answer;
}

absl::Status Expect(const Signature& signature, const std::map<TensorId, HostTensor>& expected,
                    Answer& answer) {
  for (const auto& [id, tensor] : expected) {
    ABSL_ASSIGN_OR_RETURN(HostTensor laid_out, LayOut(tensor, signature.descriptor(id)));
    if (!answer.Replace(signature.descriptor(id).uid(), std::move(laid_out))) {
      return Invalid("--expect gives ", NameOf(signature, id), ", but no answer holds it if it is ",
                     "resident");
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<Signature> ReadSignature(const Arguments& arguments, client::Transport& transport,
                                        std::optional<v1::Graph>& proto) {
  if (arguments.model.empty()) {
    ABSL_ASSIGN_OR_RETURN(proto, ReadGraphFile(arguments.graph_path));
    ABSL_ASSIGN_OR_RETURN(const Graph graph, Graph::Create(*proto));
    return Signature(graph);
  }
  v1::CompileRequest request;
  request.set_model(arguments.model);
  ABSL_ASSIGN_OR_RETURN(const v1::CompileResponse compiled,
                        transport.Call(&Stub::Compile, request, Idempotence::kStateless));
  return Signature(compiled);
}

std::string WorkloadName(const Arguments& arguments) {
  std::string name = arguments.model;
  if (name.empty()) name = std::filesystem::path(arguments.graph_path).stem();
  for (const auto& [dim, size] : arguments.sizes) absl::StrAppend(&name, " ", dim, "=", size);
  return name;
}

}  // namespace

absl::StatusOr<Workload> Prepare(const WorkloadSpec& spec, const Options& options,
                                 client::Connection& connection) {
  const Arguments& arguments = spec.arguments;
  Workload workload{.name = WorkloadName(arguments), .weight = spec.weight};
  absl::FPrintF(stderr, "kernelwire: preparing %s\n", workload.name);

  std::optional<v1::Graph> graph;
  ABSL_ASSIGN_OR_RETURN(const Signature signature,
                        ReadSignature(arguments, connection.transport(), graph));
  ABSL_ASSIGN_OR_RETURN(const Inputs inputs, Inputs::Read(signature, arguments));
  ABSL_ASSIGN_OR_RETURN(const auto expected, ReadExpectedOutputs(signature, arguments));
  for (const TensorId id : inputs.ids()) {
    if (expected.empty() || !inputs.IsRandom(id)) continue;
    return Invalid("--expect needs every input to be given, but ", NameOf(signature, id),
                   " is random");
  }

  RequestMaker maker(signature, inputs, connection, options.seed);
  ABSL_RETURN_IF_ERROR(maker.MakeResident(arguments.load.resident));
  ABSL_ASSIGN_OR_RETURN(auto requests, maker.Make(graph ? &*graph : nullptr, arguments));
  for (v1::ExecuteRequest& request : requests) {
    Workload::Variant& variant = workload.variants.emplace_back();
    ABSL_ASSIGN_OR_RETURN(variant.answer, LearnAnswer(request, options, connection.transport()));
    ABSL_RETURN_IF_ERROR(Expect(signature, expected, variant.answer));
    *variant.request.mutable_call() = std::move(request);
  }
  return workload;
}

absl::StatusOr<Workload> PreparePrompts(const Arguments& arguments, const client::Client& client) {
  const Options& options = arguments.load;
  Workload workload{.name = absl::StrCat(arguments.model, options.bound_plan_id, " in=",
                                         options.prompt_tokens, " out=", options.new_tokens)};
  if (options.shared_tokens > 0) absl::StrAppend(&workload.name, " shared=", options.shared_tokens);
  absl::FPrintF(stderr, "kernelwire: preparing %s\n", workload.name);

  v1::GenerateRequest common = arguments.generation;
  if (!options.bound_plan_id.empty()) {
    common.set_bound_plan_id(options.bound_plan_id);
    workload.prompts.emplace(std::move(common), options.vocabulary, options);
    return workload;
  }
  ABSL_ASSIGN_OR_RETURN(const client::LanguageModel model,
                        client.GetLanguageModel(arguments.model));
  common.set_model(arguments.model);
  const int64_t vocabulary =
      options.vocabulary > 0 ? options.vocabulary : model.info().vocabulary();
  const Prompts& prompts = workload.prompts.emplace(std::move(common), vocabulary, options);
  const auto cancel = [](const v1::GenerateResponse& /*first*/) { return false; };
  ABSL_RETURN_IF_ERROR(model.Generate(prompts.NewRequest(options.seed + 1), cancel).status());
  return workload;
}

}  // namespace kernelwire::cli::load
