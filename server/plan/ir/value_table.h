#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <span>

#include "graph/ir/dim.h"
#include "graph/ir/tensor_info.h"
#include "server/plan/ir/value.h"

namespace kernelwire {

// A plan's values and the storage that they share. A storage is identified by the ValueId of its
// owner, and is either a tensor that calls bind or a part of the workspace.
class ValueTable {
 public:
  // Every tensor gets storage of its own, except the outputs of in-place updates.
  explicit ValueTable(std::span<const TensorInfo> tensors);

  ValueId size() const { return static_cast<ValueId>(entries_.size()); }
  // References stay valid when values are added.
  const Value& operator[](int64_t id) const { return entries_[id].value; }

  ValueId storage(ValueId id) const { return entries_[id].storage; }
  // From the first element of its storage, in elements.
  const Dim& offset(ValueId id) const { return entries_[id].offset; }
  // The bound tensor that holds its storage, or nothing if the workspace does.
  std::optional<TensorId> tensor(ValueId id) const { return entries_[storage(id)].tensor; }
  // False if working out its dims, strides or offset overflowed.
  bool IsAddressable(ValueId id) const;

  // Empty strides mean contiguous.
  ValueId AddTemporary(DataType type, Dims dims, Dims strides = {});
  ValueId AddView(ValueId base, Dims dims, Dims strides, const Dim& offset = 0);
  // Unlike the graph's constants it is not in memory, so only a pointwise node can read it.
  ValueId AddConstant(DataType type, uint64_t code);

  // Makes `id` a view of the storage of `base`, starting `offset` elements into `base`.
  void Alias(ValueId id, ValueId base, Dims strides, const Dim& offset);
  void SetRaggedMultiplier(ValueId id, int64_t multiplier);
  // Moves a storage out of the workspace into a bound tensor. Its views then need Realign().
  void MoveToTensor(ValueId storage, TensorId tensor);
  // Makes a workspace storage a part of the storage of `base`. Its views then need Realign().
  void MoveInto(ValueId storage, ValueId base, const Dim& offset);
  void Realign();

 private:
  struct Entry {
    Value value;
    ValueId storage = 0;
    Dim offset;
    std::optional<TensorId> tensor;
  };

  void Align(Entry& entry) const;

  std::deque<Entry> entries_;
};

}  // namespace kernelwire
