#include "server/plan/bindings.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"

namespace kernelwire {
namespace {

using Ints = std::span<const int64_t>;
using Strides = absl::InlinedVector<int64_t, kMaxRank>;

std::string Print(Ints values) { return absl::StrCat("[", absl::StrJoin(values, ", "), "]"); }

// Strides saturate on overflow. A view with such a stride fails the bounds check anyway.
Strides RowMajor(Ints dims) {
  Strides strides(dims.size(), 1);
  for (size_t axis = dims.size(); axis-- > 1;) {
    if (__builtin_mul_overflow(strides[axis], dims[axis], &strides[axis - 1])) {
      strides[axis - 1] = INT64_MAX;
    }
  }
  return strides;
}

Strides DeclaredStrides(const TensorInfo& tensor, Ints dims) {
  if (!tensor.has_declared_strides) return RowMajor(dims);
  Strides strides;
  for (const Dim& stride : tensor.strides) strides.push_back(stride.constant().value_or(0));
  return strides;
}

// How many elements a view spans, from its first to its last. Dims are positive. Saturates.
int64_t Reach(Ints dims, Ints strides) {
  int64_t reach = 1;
  for (size_t axis = 0; axis < dims.size(); ++axis) {
    int64_t step = 0;
    if (__builtin_mul_overflow(dims[axis] - 1, strides[axis], &step) ||
        __builtin_add_overflow(reach, step, &reach)) {
      return INT64_MAX;
    }
  }
  return reach;
}

// Returns the view's Reach, if it is laid out as the descriptor says. `dims` has the same rank.
absl::StatusOr<int64_t> CheckLayout(const BindingSite& site, const v1::TensorView& view,
                                    Ints dims) {
  const Strides strides = view.strides().empty()
                              ? RowMajor(dims)
                              : Strides(view.strides().begin(), view.strides().end());
  if (strides.size() != dims.size()) {
    return site.Refuse(Reason::kInvalidValue, "resident.strides",
                       absl::StrFormat("has %d strides for dims %s; give one for each, or none",
                                       strides.size(), Print(dims)));
  }
  if (std::ranges::count(dims, 0) > 0) return 0;

  const Strides declared = DeclaredStrides(site.graph.tensors()[site.tensor], dims);
  for (size_t axis = 0; axis < dims.size(); ++axis) {
    if (dims[axis] == 1 || strides[axis] == declared[axis]) continue;
    return site.Refuse(
        Reason::kInvalidBinding, "resident.strides",
        absl::StrFormat("the view has strides %s, but the graph reads it with %s; declare the "
                        "view's strides in the graph's tensor, or bind a view with the graph's",
                        Print(strides), Print(declared)));
  }
  return Reach(dims, declared);
}

// The bytes from the view's first element to its last.
absl::StatusOr<std::span<std::byte>> Locate(const BindingSite& site, const ResidentTensor& resident,
                                            int64_t offset, int64_t reach, bool is_written) {
  if (offset < 0 || offset > resident.elements || reach > resident.elements - offset) {
    return site.Refuse(Reason::kInvalidBinding, offset == 0 ? "resident.dims" : "resident.offset",
                       absl::StrFormat("the view reaches over %d elements from offset %d, but the "
                                       "resident tensor has %d",
                                       reach, offset, resident.elements));
  }
  const int bits = BitsOf(resident.type);
  const int64_t alignment = RequiredAlignment(site.graph.tensors()[site.tensor]);
  if (offset * bits % (8 * alignment) != 0) {
    return site.Refuse(Reason::kInvalidBinding, "resident.offset",
                       absl::StrFormat("offset %d is %g bytes, but the graph promises a multiple "
                                       "of %d; move the view, or declare a smaller alignment",
                                       offset, static_cast<double>(offset) * bits / 8, alignment));
  }
  if (is_written && reach * bits % 8 != 0 && offset + reach != resident.elements) {
    return site.Refuse(Reason::kInvalidBinding, "resident.dims",
                       "a written view must end on a whole byte, or at the resident tensor's end");
  }
  return std::span(resident.buffer.data() + offset * bits / 8, BytesOf(resident.type, reach));
}

}  // namespace

std::string BindingSite::Field(std::string_view member) const {
  return absl::StrCat("bindings[", index, "]", member.empty() ? "" : ".", member);
}

absl::Status BindingSite::Refuse(Reason reason, std::string_view member,
                                 std::string_view problem) const {
  return kernelwire::Refuse(reason, Field(member),
                            absl::StrCat(Field(""), " ", graph.TensorLabel(tensor), ": ", problem));
}

int64_t RequiredAlignment(const TensorInfo& tensor) {
  return std::clamp(tensor.alignment_bytes, BytesOf(tensor.type, 1), kMemoryAlignment);
}

Bindings::Bindings(const Graph& graph)
    : graph_(&graph),
      roles_(graph.tensors().size(), Role::kInternal),
      addresses_(graph.tensors().size()),
      sizes_(graph) {
  for (const TensorId tensor : graph.inputs()) roles_[tensor] = Role::kInput;
  for (const TensorId tensor : graph.outputs()) roles_[tensor] = Role::kOutput;
}

Bindings::Bindings(const Bindings* fixed)
    : graph_(fixed->graph_),
      fixed_(fixed),
      roles_(fixed->roles_),
      addresses_(fixed->addresses_),
      sizes_(fixed->sizes_) {}

absl::StatusOr<BindingSite> Bindings::Add(const v1::Binding& binding, int index,
                                          FindResident find) {
  ABSL_ASSIGN_OR_RETURN(const TensorId tensor, FindTensor(binding, index));
  const BindingSite site{.graph = *graph_, .index = index, .tensor = tensor};
  const TensorInfo& info = graph_->tensors()[tensor];
  const auto refuse = [&site](std::string_view problem) {
    return site.Refuse(Reason::kInvalidBinding, "", problem);
  };

  const Role role = std::exchange(roles_[tensor], Role::kBound);
  if (role == Role::kBound) {
    const bool is_fixed = fixed_ != nullptr && fixed_->is_bound(tensor);
    return refuse(is_fixed ? "is already fixed by the bound plan" : "is bound twice");
  }
  if (role == Role::kInternal) {
    if (!info.storage) return refuse("is virtual; only inputs and outputs can be bound");
    return refuse(absl::StrCat("shares the storage of ", graph_->TensorLabel(*info.storage),
                               "; bind only that"));
  }
  if (info.value_code && !info.is_runtime_value) {
    return refuse("is a constant; set is_runtime_value in the graph to let calls change it");
  }
  if (binding.source_case() == v1::Binding::SOURCE_NOT_SET) {
    return site.Refuse(Reason::kAttributeNotSet, "source", "needs data, scalar or resident");
  }

  const bool is_written = role == Role::kOutput || info.is_updated;
  if (binding.has_resident()) {
    ABSL_RETURN_IF_ERROR(AddView(site, binding.resident(), is_written, find));
  } else if (is_written) {
    return refuse(info.is_updated
                      ? "is updated in place, so it must be bound to a resident tensor"
                      : "is an output: bind a resident tensor, or nothing to get it in the reply");
  }
  return site;
}

Bindings Bindings::Repacked(std::span<const Repacking> repackings) const {
  Bindings repacked = *this;
  repacked.footprint_ = {};
  for (size_t i = 0; i < viewers_.size(); ++i) {
    ResidentView view = footprint_.views()[i];
    if (const Repacking* found = FindRepacking(repackings, viewers_[i])) {
      view.repacked = found->matrices;
    }
    repacked.footprint_.Add(std::move(view));
  }
  return repacked;
}

std::vector<std::string> Bindings::resident_ids() const {
  std::vector<std::string> ids;
  ids.reserve(viewers_.size());
  for (const ResidentView& view : footprint_.views()) ids.push_back(view.tensor->id);
  return ids;
}

int64_t Bindings::version() const {
  int64_t sum = 0;
  for (const ResidentView& view : footprint_.views()) sum += view.tensor->version();
  return sum;
}

void Bindings::CountWrites() const {
  if (!footprint_.has_writes()) return;
  for (const ResidentView& view : footprint_.views()) {
    if (view.is_written) view.tensor->CountWrite();
  }
}

absl::StatusOr<TensorId> Bindings::FindTensor(const v1::Binding& binding, int index) const {
  std::optional<TensorId> tensor;
  if (binding.has_name()) tensor = graph_->FindTensorByName(binding.name());
  if (binding.has_uid()) tensor = graph_->FindTensorByUid(binding.uid());
  if (tensor) return *tensor;

  const std::string field = absl::StrCat("bindings[", index, "]");
  if (binding.has_name()) {
    return Refuse(Reason::kTensorNotFound, field + ".name",
                  absl::StrCat(field, ": the graph has no tensor named ", Quoted(binding.name())));
  }
  if (binding.has_uid()) {
    return Refuse(Reason::kTensorNotFound, field + ".uid",
                  absl::StrCat(field, ": the graph has no tensor with uid ", binding.uid()));
  }
  return Refuse(Reason::kAttributeNotSet, field + ".name", field + ": needs a name or a uid");
}

absl::Status Bindings::AddView(const BindingSite& site, const v1::TensorView& view, bool is_written,
                               FindResident find) {
  ABSL_ASSIGN_OR_RETURN(std::shared_ptr<const ResidentTensor> resident,
                        find(view.tensor_id(), site.Field("resident.tensor_id")));
  if (const DataType type = graph_->tensors()[site.tensor].type; resident->type != type) {
    return site.Refuse(
        Reason::kTypeMismatch, "resident.tensor_id",
        absl::StrFormat("is %v in the graph, but the resident tensor is %v", type, resident->type));
  }
  const Ints dims = view.dims().empty() ? Ints(resident->dims) : Ints(view.dims());
  ABSL_RETURN_IF_ERROR(sizes_.Observe(site.tensor, dims, site.Field("resident.dims")));
  ABSL_ASSIGN_OR_RETURN(const int64_t reach, CheckLayout(site, view, dims));
  ABSL_ASSIGN_OR_RETURN(const std::span<std::byte> bytes,
                        Locate(site, *resident, view.offset(), reach, is_written));

  const int64_t offset_bytes = bytes.data() - resident->buffer.data();
  ResidentView added{std::move(resident), offset_bytes, std::ssize(bytes), is_written};
  if (fixed_ != nullptr) ABSL_RETURN_IF_ERROR(fixed_->CheckOverlap(site, added));
  ABSL_RETURN_IF_ERROR(CheckOverlap(site, added));
  Place(site.tensor, bytes.data());
  footprint_.Add(std::move(added));
  viewers_.push_back(site.tensor);
  return absl::OkStatus();
}

absl::Status Bindings::CheckOverlap(const BindingSite& site, const ResidentView& view) const {
  if (!footprint_.ConflictsWith(view.bytes(), view.is_written)) return absl::OkStatus();
  const std::span<const ResidentView> views = footprint_.views();
  const auto other = std::ranges::find_if(views, [&view](const ResidentView& candidate) {
    Footprint alone;
    alone.Add(candidate);
    return alone.ConflictsWith(view.bytes(), view.is_written);
  });
  return site.Refuse(Reason::kInvalidBinding, "resident",
                     absl::StrCat("overlaps ", graph_->TensorLabel(viewers_[other - views.begin()]),
                                  " in their resident tensor, and one of them is written"));
}

}  // namespace kernelwire
