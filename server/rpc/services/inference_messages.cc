#include "server/rpc/services/inference_messages.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "graph/validate/fault.h"

namespace kernelwire {
namespace {

using Input = inference::ModelInferRequest::InferInputTensor;
using Parameters = google::protobuf::Map<std::string, inference::InferParameter>;

constexpr std::string_view kPlatform = "kernelwire";
// Stock clients send these, and none of them changes a result. The first is about models that
// answer more than once, and the others say how the protocol's HTTP form would frame the tensors.
constexpr auto kIdleParameters =
    std::to_array<std::string_view>({"triton_enable_empty_final_response", "binary_data",
                                     "binary_data_output", "binary_data_size"});
// An id is kept until its call ends, and no limit on memory counts it.
constexpr size_t kMaxIdBytes = 1024;

inference::DataType ToInference(DataType type) {
  constexpr auto kTypes = std::to_array<std::pair<DataType, inference::DataType>>({
      {DataType::kBool, inference::TYPE_BOOL},
      {DataType::kUint8, inference::TYPE_UINT8},
      {DataType::kInt8, inference::TYPE_INT8},
      {DataType::kInt32, inference::TYPE_INT32},
      {DataType::kInt64, inference::TYPE_INT64},
      {DataType::kFloat16, inference::TYPE_FP16},
      {DataType::kFloat32, inference::TYPE_FP32},
      {DataType::kFloat64, inference::TYPE_FP64},
      {DataType::kBFloat16, inference::TYPE_BF16},
  });
  for (const auto& [ours, theirs] : kTypes) {
    if (ours == type) return theirs;
  }
  return inference::TYPE_INVALID;
}

// "FP32".
std::string_view DatatypeOf(DataType type) {
  return absl::StripPrefix(inference::DataType_Name(ToInference(type)), "TYPE_");
}

// What the paths of an element's fields start with: "inputs[2].".
std::string PrefixOf(std::string_view list, int index) {
  return absl::StrCat(list, "[", index, "].");
}

template <typename... Parts>
absl::Status RefuseField(Reason reason, const std::string& field, const Parts&... parts) {
  return Refuse(reason, field, absl::StrCat(field, " ", parts...));
}

absl::Status CheckParameters(const Parameters& parameters, std::string_view prefix) {
  for (const auto& [name, value] : parameters) {
    if (std::ranges::count(kIdleParameters, name) > 0) continue;
    return RefuseField(Reason::kUnsupported, absl::StrCat(prefix, "parameters"), "has ",
                       Quoted(name), ", which this server does not support");
  }
  return absl::OkStatus();
}

// Where the tensor with this name is among `tensors`, which are a model's inputs or its outputs.
absl::StatusOr<size_t> FindByName(const Graph& graph, std::span<const TensorId> tensors,
                                  const Model::NameIndex& index, std::string_view name,
                                  std::string_view prefix) {
  if (const auto found = index.find(name); found != index.end()) return found->second;
  const auto label = [&graph](std::string* out, TensorId id) { *out += graph.TensorLabel(id); };
  return RefuseField(Reason::kTensorNotFound, absl::StrCat(prefix, "name"), "is ", Quoted(name),
                     "; the model has ", absl::StrJoin(tensors, ", ", label));
}

template <typename Element, typename Number>
absl::StatusOr<std::string> ToRaw(const google::protobuf::RepeatedField<Number>& numbers,
                                  const std::string& field) {
  std::string raw(numbers.size() * sizeof(Element), '\0');
  for (int i = 0; i < numbers.size(); ++i) {
    const auto element = static_cast<Element>(numbers[i]);
    if (sizeof(Element) < sizeof(Number) && element != numbers[i]) {
      return RefuseField(Reason::kInvalidValue, absl::StrCat(field, "[", i, "]"), "is ",
                         +numbers[i], ", which the input's type cannot hold");
    }
    std::memcpy(raw.data() + i * sizeof(Element), &element, sizeof(Element));
  }
  return raw;
}

absl::StatusOr<std::string> ToRaw(const Input& input, DataType type, const std::string& prefix) {
  const inference::InferTensorContents& contents = input.contents();
  const auto convert = [&]<typename Element>(Element /*of_its_type*/, std::string_view name,
                                             const auto& numbers) -> absl::StatusOr<std::string> {
    const std::string field = absl::StrCat(prefix, "contents.", name);
    double count = 1;  // Wide enough for any shape, and exact for one that fits a message.
    for (const int64_t size : input.shape()) count *= static_cast<double>(size);
    if (count == numbers.size()) return ToRaw<Element>(numbers, field);
    return RefuseField(Reason::kShapeMismatch, field, "has ", numbers.size(),
                       " elements, but the shape [", absl::StrJoin(input.shape(), ", "), "] takes ",
                       count);
  };
  switch (type) {
    case DataType::kBool:
      return convert(bool{}, "bool_contents", contents.bool_contents());
    case DataType::kUint8:
      return convert(uint8_t{}, "uint_contents", contents.uint_contents());
    case DataType::kInt8:
      return convert(int8_t{}, "int_contents", contents.int_contents());
    case DataType::kInt32:
      return convert(int32_t{}, "int_contents", contents.int_contents());
    case DataType::kInt64:
      return convert(int64_t{}, "int64_contents", contents.int64_contents());
    case DataType::kFloat32:
      return convert(float{}, "fp32_contents", contents.fp32_contents());
    case DataType::kFloat64:
      return convert(double{}, "fp64_contents", contents.fp64_contents());
    default:
      return RefuseField(Reason::kInvalidValue, absl::StrCat(prefix, "contents"), "cannot hold ",
                         DatatypeOf(type), "; send raw_input_contents");
  }
}

// `raw` is null if the request has typed contents.
absl::Status AddBinding(const Model& model, const Input& input, std::string* raw,
                        v1::ExecuteRequest& call) {
  const std::string prefix = PrefixOf("inputs", call.bindings_size());
  ABSL_ASSIGN_OR_RETURN(const size_t index, FindByName(model.graph(), model.inputs(),
                                                       model.input_index(), input.name(), prefix));
  const DataType type = model.graph().tensors()[model.inputs()[index]].type;
  if (input.datatype() != DatatypeOf(type)) {
    return RefuseField(Reason::kTypeMismatch, prefix + "datatype", "is ", Quoted(input.datatype()),
                       "; ", Quoted(input.name()), " takes ", DatatypeOf(type));
  }
  if (raw != nullptr && input.contents().ByteSizeLong() > 0) {
    return RefuseField(Reason::kInvalidValue, prefix + "contents",
                       "is set, and so is raw_input_contents; send one");
  }
  ABSL_ASSIGN_OR_RETURN(std::string bytes,
                        raw != nullptr ? std::move(*raw) : ToRaw(input, type, prefix));

  v1::Binding& binding = *call.add_bindings();
  binding.set_name(input.name());
  v1::TensorData& data = *binding.mutable_data();
  *data.mutable_dims() = input.shape();
  if (input.shape().empty()) data.add_dims(1);  // A graph's scalars have rank 1.
  data.set_raw(absl::Cord(std::move(bytes)));
  return absl::OkStatus();
}

// Leaves out the first `skipped` dimensions.
void SetShape(const TensorInfo& info, size_t skipped,
              google::protobuf::RepeatedField<int64_t>& to) {
  for (const Dim& dim : std::span(info.dims).subspan(skipped)) to.Add(dim.constant().value_or(-1));
}

}  // namespace

absl::StatusOr<std::shared_ptr<const Model>> FindInferenceModel(const ModelRepository& models,
                                                                std::string_view name,
                                                                std::string_view version) {
  ABSL_ASSIGN_OR_RETURN(std::shared_ptr<const Model> model, models.FindToExecute(name));
  if (!version.empty() && version != kModelVersion) {
    return Refuse(Reason::kModelNotFound, "version",
                  absl::StrCat("the model ", Quoted(name), " has no version ", Quoted(version),
                               ", only ", kModelVersion));
  }
  for (const std::span<const TensorId> tensors : {model->inputs(), model->outputs()}) {
    for (const TensorId tensor : tensors) {
      const TensorInfo& info = model->graph().tensors()[tensor];
      const bool has_type = ToInference(info.type) != inference::TYPE_INVALID;
      const bool is_contiguous =
          !info.has_declared_strides || info.strides == ContiguousStrides(info.dims);
      if (has_type && is_contiguous && !info.is_updated) continue;
      return Refuse(Reason::kUnsupported, "",
                    absl::StrCat(model->graph().TensorLabel(tensor), " of the model ", Quoted(name),
                                 !has_type        ? absl::StrCat(" is ", info.type)
                                 : !is_contiguous ? " has strides"
                                                  : " is updated in place",
                                 ", which this protocol cannot express; call it through "
                                 "kernelwire.v1.KernelService"));
    }
  }
  return model;
}

inference::ModelMetadataResponse MetadataOf(const Model& model) {
  inference::ModelMetadataResponse metadata;
  metadata.set_name(model.name());
  metadata.add_versions(kModelVersion);
  metadata.set_platform(kPlatform);
  const auto describe = [&graph = model.graph()](TensorId tensor, auto& to) {
    to.set_name(graph.descriptor(tensor).name());
    to.set_datatype(DatatypeOf(graph.tensors()[tensor].type));
    SetShape(graph.tensors()[tensor], 0, *to.mutable_shape());
  };
  for (const TensorId input : model.inputs()) describe(input, *metadata.add_inputs());
  for (const TensorId output : model.outputs()) describe(output, *metadata.add_outputs());
  return metadata;
}

inference::ModelConfig ConfigOf(const Model& model) {
  const Graph& graph = model.graph();
  const std::optional<SymbolId> batch = model.batch_dim();
  // The protocol's clients cannot give a shape to a tensor that has no other dimension.
  const auto starts_with_batch = [&](TensorId tensor) {
    const auto& dims = graph.tensors()[tensor].dims;
    return dims.size() > 1 && dims.front().symbol() == batch;
  };
  const bool has_batch = batch && std::ranges::all_of(model.inputs(), starts_with_batch) &&
                         std::ranges::all_of(model.outputs(), starts_with_batch);

  inference::ModelConfig config;
  config.set_name(model.name());
  config.set_platform(kPlatform);
  if (has_batch) {
    const int64_t max_rows = std::min<int64_t>(graph.symbol_maxima()[*batch], INT32_MAX);
    config.set_max_batch_size(static_cast<int32_t>(max_rows));
  }
  if (model.batcher() != nullptr) config.mutable_dynamic_batching();
  const auto describe = [&](TensorId tensor, auto& to) {
    to.set_name(graph.descriptor(tensor).name());
    to.set_data_type(ToInference(graph.tensors()[tensor].type));
    SetShape(graph.tensors()[tensor], has_batch ? 1 : 0, *to.mutable_dims());
  };
  for (const TensorId input : model.inputs()) {
    inference::ModelInput& described = *config.add_input();
    describe(input, described);
    described.set_optional(graph.tensors()[input].value_code.has_value());
  }
  for (const TensorId output : model.outputs()) describe(output, *config.add_output());
  return config;
}

absl::StatusOr<v1::ExecuteRequest> Inference::ToCall(const ModelRepository& models,
                                                     inference::ModelInferRequest& request) {
  if (request.id().size() > kMaxIdBytes) {
    return RefuseField(Reason::kInvalidValue, "id", "has ", request.id().size(),
                       " bytes; expected at most ", kMaxIdBytes);
  }
  response_.set_id(std::move(*request.mutable_id()));
  ABSL_ASSIGN_OR_RETURN(const auto model,
                        FindInferenceModel(models, request.model_name(), request.model_version()));
  response_.set_model_name(model->name());
  response_.set_model_version(kModelVersion);
  ABSL_RETURN_IF_ERROR(CheckParameters(request.parameters(), ""));

  if (std::cmp_greater(request.inputs_size(), model->inputs().size())) {
    return RefuseField(Reason::kInvalidBinding, "inputs", "has ", request.inputs_size(),
                       " tensors; the model takes ", model->inputs().size());
  }
  // Before the count below, since an input in shared memory has parameters and no raw entry.
  for (int i = 0; i < request.inputs_size(); ++i) {
    ABSL_RETURN_IF_ERROR(CheckParameters(request.inputs(i).parameters(), PrefixOf("inputs", i)));
  }
  auto& raws = *request.mutable_raw_input_contents();
  if (!raws.empty() && raws.size() != request.inputs_size()) {
    return RefuseField(Reason::kInvalidValue, "raw_input_contents", "has ", raws.size(),
                       " entries for ", request.inputs_size(),
                       " inputs; give one for each, or none");
  }

  v1::ExecuteRequest call;
  call.set_model(model->name());
  for (int i = 0; i < request.inputs_size(); ++i) {
    std::string* const raw = raws.empty() ? nullptr : &raws[i];
    ABSL_RETURN_IF_ERROR(AddBinding(*model, request.inputs(i), raw, call));
  }
  ABSL_RETURN_IF_ERROR(ChooseOutputs(*model, request));
  return call;
}

absl::Status Inference::ChooseOutputs(const Model& model,
                                      const inference::ModelInferRequest& request) {
  const auto choose = [&](size_t index) {
    const TensorId tensor = model.outputs()[index];
    chosen_outputs_.push_back(static_cast<int>(index));
    inference::ModelInferResponse::InferOutputTensor& output = *response_.add_outputs();
    output.set_name(model.graph().descriptor(tensor).name());
    output.set_datatype(DatatypeOf(model.graph().tensors()[tensor].type));
  };
  if (request.outputs().empty()) {
    for (size_t index = 0; index < model.outputs().size(); ++index) choose(index);
    return absl::OkStatus();
  }
  std::vector<bool> is_chosen(model.outputs().size());
  for (const auto& wanted : request.outputs()) {
    const std::string prefix = PrefixOf("outputs", response_.outputs_size());
    ABSL_RETURN_IF_ERROR(CheckParameters(wanted.parameters(), prefix));
    ABSL_ASSIGN_OR_RETURN(
        const size_t index,
        FindByName(model.graph(), model.outputs(), model.output_index(), wanted.name(), prefix));
    if (is_chosen[index]) {
      return RefuseField(Reason::kInvalidValue, prefix + "name", "repeats ", Quoted(wanted.name()));
    }
    is_chosen[index] = true;
    choose(index);
  }
  return absl::OkStatus();
}

void Inference::SetResult(const v1::ExecuteResponse& result) {
  for (int i = 0; i < response_.outputs_size(); ++i) {
    const v1::TensorData& data = result.outputs(chosen_outputs_[i]).data();
    *response_.mutable_outputs(i)->mutable_shape() = data.dims();
    absl::CopyCordToString(data.raw(), response_.add_raw_output_contents());
  }
}

}  // namespace kernelwire
