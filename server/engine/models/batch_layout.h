#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/inlined_vector.h"
#include "absl/status/statusor.h"
#include "graph/ir/graph.h"
#include "kernelwire/v1/model.pb.h"
#include "kernelwire/v1/service.pb.h"
#include "server/plan/bound_plan.h"

namespace kernelwire {

std::optional<SymbolId> FindSymbol(const Graph& graph, std::string_view name);

// How calls to a model become one call, and how its reply becomes theirs. Each call gets a run of
// the batch's rows, and lies at the start of every padded dimension. Immutable.
class BatchLayout {
 public:
  using OwnedSizes = absl::InlinedVector<int64_t, 4>;

  // A call that can share a launch. It points into its request.
  struct Member {
    const v1::ExecuteRequest* request = nullptr;
    OwnedSizes sizes;
    // For each of the model's inputs; null leaves it at its default.
    absl::InlinedVector<const v1::Binding*, 4> inputs;
  };

  // The calls that have been chosen for one launch.
  class Batch {
   public:
    explicit Batch(const BatchLayout& layout) : layout_(layout) {}

    // False if `member` differs from the others in more than its rows and lengths, if there is no
    // room for it, or if mixing classes of lengths would add more than `max_padding` to the volume.
    bool Accepts(const Member& member, double max_padding) const;
    bool is_full() const;
    // It must outlive the batch.
    void Add(const Member& member);

    // About how many bytes Merge writes.
    int64_t input_bytes() const;
    // Sizes are rounded up, so that few distinct ones occur and their launches can be replayed.
    v1::ExecuteRequest Merge() const;
    // For each member in turn, its part of the reply to the merged call.
    std::vector<v1::ExecuteResponse> Split(const v1::ExecuteResponse& reply) const;

   private:
    OwnedSizes SizesWith(const Member& member) const;
    OwnedSizes RoundedSizes() const;

    const BatchLayout& layout_;
    std::vector<const Member*> members_;
    OwnedSizes sizes_;       // The sum of the rows, and the greatest lengths.
    double own_volume_ = 0;  // The sum of the members' volumes.
  };

  // UNIMPLEMENTED says why the model's calls have to run one by one. Any other error is a fault in
  // what `saved` declares. The plan must outlive the layout.
  static absl::StatusOr<BatchLayout> Create(const BoundPlan& plan, const v1::SavedModel& saved);

  // For a request that is known to be valid at these sizes. Nothing if it has to run alone.
  std::optional<Member> AsMember(const v1::ExecuteRequest& request, Sizes sizes) const;

 private:
  static constexpr int kShared = -1;
  // An input or an output.
  struct BatchedTensor {
    TensorId tensor = 0;
    int batch_axis = kShared;  // An input without one must be the same in all members.
    uint64_t pad_code = 0;
    std::optional<SymbolId> holds_lengths_along;
  };

  explicit BatchLayout(const Graph& graph) : graph_(&graph) {}

  // Its place in inputs_, if calls supply it.
  std::optional<size_t> FindInput(std::optional<TensorId> tensor) const;
  absl::Status ReadPadding(const v1::SavedModel::Padding& padding);
  absl::Status FindBatchAxis(BatchedTensor& batched) const;
  // Whether the batch or a padded dimension enters into `dim`.
  bool Varies(const Dim& dim) const;

  bool AreAlike(const Member& a, const Member& b) const;
  // The product of the rows and the lengths, each length as its class: the next power of two.
  double VolumeAt(Sizes sizes) const;
  int64_t BytesAt(std::span<const BatchedTensor> batched_tensors, Sizes sizes) const;
  v1::TensorData MergeInput(size_t input, std::span<const Member* const> members,
                            Sizes sizes) const;

  const Graph* graph_;
  SymbolId batch_ = 0;
  std::vector<SymbolId> padded_;
  std::vector<BatchedTensor> inputs_;
  absl::flat_hash_map<TensorId, size_t> input_indices_;
  std::vector<BatchedTensor> outputs_;
};

}  // namespace kernelwire
