#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "graph/ir/graph.h"
#include "graph/ir/sizes.h"
#include "graph/validate/fault.h"
#include "kernelwire/v1/service.pb.h"
#include "server/device/footprint.h"
#include "server/device/resident_tensor.h"
#include "server/plan/passes/repacking.h"

namespace kernelwire {

// Where a binding is in its request. Its errors read `bindings[2] "x": ...`.
struct BindingSite {
  const Graph& graph;
  int index = 0;
  TensorId tensor = 0;

  // `member` is a path below the binding, such as "resident.offset", or empty.
  std::string Field(std::string_view member) const;
  absl::Status Refuse(Reason reason, std::string_view member, std::string_view problem) const;
};

// What a bound tensor's address must be a multiple of.
int64_t RequiredAlignment(const TensorInfo& tensor);

// The bindings of one call or one bound plan, each checked as it is added. Holds on to the resident
// tensors. The graph must outlive it.
class Bindings {
 public:
  // The second argument is the field to blame for an unknown id.
  using FindResident = absl::FunctionRef<absl::StatusOr<std::shared_ptr<const ResidentTensor>>(
      std::string_view, std::string_view)>;

  explicit Bindings(const Graph& graph);
  // Starts from a bound plan's bindings, which are not checked again and must outlive the result.
  static Bindings Extending(const Bindings& fixed) { return Bindings(&fixed); }

  // Marks the input or output that `binding` names as bound; binding it twice is an error. A
  // resident view needs nothing more. For any other source, the caller checks it and calls Place.
  absl::StatusOr<BindingSite> Add(const v1::Binding& binding, int index, FindResident find);
  void Place(TensorId tensor, void* address) { addresses_[tensor] = address; }

  // The same bindings, for a plan that reads these tensors transposed. They are ordered by tensor.
  Bindings Repacked(std::span<const Repacking> repackings) const;

  bool is_bound(TensorId tensor) const { return roles_[tensor] == Role::kBound; }
  SizeSolver& sizes() { return sizes_; }
  // By TensorId.
  std::span<void* const> addresses() const { return addresses_; }

  // These cover only what was added here, not what came from Extending.
  const Footprint& footprint() const { return footprint_; }
  std::span<const TensorId> viewers() const { return viewers_; }
  std::vector<std::string> resident_ids() const;
  // The sum of the resident tensors' versions, which CountWrites raises for the written ones.
  int64_t version() const;
  void CountWrites() const;

 private:
  enum class Role : uint8_t { kInternal, kInput, kOutput, kBound };

  explicit Bindings(const Bindings* fixed);

  absl::StatusOr<TensorId> FindTensor(const v1::Binding& binding, int index) const;
  absl::Status AddView(const BindingSite& site, const v1::TensorView& view, bool is_written,
                       FindResident find);
  absl::Status CheckOverlap(const BindingSite& site, const ResidentView& view) const;

  const Graph* graph_;
  const Bindings* fixed_ = nullptr;
  std::vector<Role> roles_;
  std::vector<void*> addresses_;
  SizeSolver sizes_;
  Footprint footprint_;
  std::vector<TensorId> viewers_;  // The graph's tensor for each of the footprint's views.
};

}  // namespace kernelwire
