#include "server/engine/models/weights.h"

#include <algorithm>
#include <optional>
#include <string_view>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "formats/errors.h"
#include "graph/validate/fault.h"
#include "server/engine/models/sha256.h"

namespace kernelwire {
namespace {

// The tensor that `weight` stands for, if `entry` can be its storage.
absl::StatusOr<TensorId> CheckWeight(const Graph& graph,
                                     const absl::flat_hash_set<TensorId>& inputs,
                                     const v1::SavedModel::Weight& weight,
                                     const StoredTensor& entry) {
  const std::optional<TensorId> tensor = graph.FindTensorByUid(weight.uid());
  if (!tensor || !inputs.contains(*tensor)) {
    return Invalid("the graph has no input with uid ", weight.uid());
  }
  const TensorInfo& info = graph.tensors()[*tensor];
  if (info.is_updated) {
    return Invalid("the graph updates ", graph.TensorLabel(*tensor),
                   ", but a saved model's weights are shared by all its callers");
  }
  const bool has_type = entry.type == (IsSubByte(info.type) ? DataType::kUint8 : info.type);
  if (has_type && (entry.dims.size() == 1 || std::ranges::equal(entry.dims, weight.dims()))) {
    return *tensor;
  }
  return Invalid(graph.TensorLabel(*tensor), " is ", info.type, " [",
                 absl::StrJoin(weight.dims(), ", "), "], but the entry ", Quoted(weight.entry()),
                 " is ", entry.type, " [", absl::StrJoin(entry.dims, ", "), "]");
}

absl::StatusOr<std::shared_ptr<const ResidentTensor>> UploadEntry(const v1::SavedModel& saved,
                                                                  const std::string& name,
                                                                  DataType type, FileRange unread,
                                                                  Uploader upload) {
  const bool has_checksums = !saved.sha256().empty();
  Sha256 hash;
  const auto read = [&](int64_t size_bytes) -> absl::StatusOr<absl::Cord> {
    ABSL_ASSIGN_OR_RETURN(absl::Cord chunk, unread.Slice(0, size_bytes).Read());
    unread = unread.Slice(size_bytes);
    if (has_checksums) hash.Add(chunk.Flatten());
    return chunk;
  };
  const int64_t elements = unread.size_bytes() * 8 / BitsOf(type);
  ResidentTensor flat{.id = name, .type = type, .dims = {elements}, .elements = elements};
  ABSL_ASSIGN_OR_RETURN(auto storage, upload(std::move(flat), read));
  if (!has_checksums) return storage;

  const auto expected = saved.entry_sha256().find(name);
  if (expected == saved.entry_sha256().end()) return Invalid("entry_sha256 lacks ", Quoted(name));
  if (std::move(hash).Finish() == expected->second) return storage;
  return absl::DataLossError(absl::StrCat(
      "the weight ", Quoted(name),
      " does not match its checksum: the weights file is damaged, or is another model's"));
}

}  // namespace

absl::StatusOr<std::shared_ptr<const BoundPlan>> BindWeights(NamedPlan named,
                                                             const v1::SavedModel& saved,
                                                             const WeightEntries& entries,
                                                             Uploader upload) {
  const Graph& graph = *named.graph;
  const absl::flat_hash_set<TensorId> inputs(graph.inputs().begin(), graph.inputs().end());
  absl::flat_hash_map<std::string, std::shared_ptr<const ResidentTensor>> resident;
  v1::BindRequest request;
  for (const v1::SavedModel::Weight& weight : saved.weights()) {
    const StoredTensor& entry = entries.at(weight.entry());
    const absl::StatusOr<TensorId> tensor = CheckWeight(graph, inputs, weight, entry);
    if (!tensor.ok()) {
      return About(absl::StrCat("weights[", request.bindings_size(), "]"), tensor.status());
    }
    if (std::shared_ptr<const ResidentTensor>& storage = resident[weight.entry()]; !storage) {
      const DataType type = graph.tensors()[*tensor].type;
      ABSL_ASSIGN_OR_RETURN(storage, UploadEntry(saved, weight.entry(), type, entry.bytes, upload));
    }
    v1::Binding& binding = *request.add_bindings();
    binding.set_uid(weight.uid());
    v1::TensorView& view = *binding.mutable_resident();
    view.set_tensor_id(weight.entry());
    *view.mutable_dims() = weight.dims();
    *view.mutable_strides() = graph.descriptor(*tensor).strides();
  }

  const auto find = [&resident](std::string_view id, std::string_view /*field*/) {
    return resident.at(id);
  };
  auto bound = BoundPlan::Create(std::move(named), request, find);
  if (bound.ok()) return bound;
  return Invalid(absl::StrReplaceAll(bound.status().message(), {{"bindings[", "weights["}}));
}

}  // namespace kernelwire
