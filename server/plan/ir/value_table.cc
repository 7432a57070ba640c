#include "server/plan/ir/value_table.h"

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>
#include <utility>

#include "server/plan/ir/strides.h"
#include "server/plan/passes/workspace.h"

namespace kernelwire {
namespace {

int64_t AlignmentOf(const TensorInfo& tensor) {
  if (tensor.is_virtual) return kWorkspaceAlignmentBytes;
  const int64_t element_bytes = BytesOf(tensor.type, 1);
  if (tensor.value_code || tensor.is_runtime_value) return element_bytes;
  return std::clamp(tensor.alignment_bytes, element_bytes, kWorkspaceAlignmentBytes);
}

}  // namespace

ValueTable::ValueTable(std::span<const TensorInfo> tensors) {
  for (const TensorInfo& tensor : tensors) {
    const TensorId owner_id = tensor.storage.value_or(size());
    const TensorInfo& owner = tensors[owner_id];
    entries_.push_back({
        .value = {.type = owner.type,
                  .dims = owner.dims,
                  .strides = owner.strides,
                  .alignment_bytes = AlignmentOf(owner),
                  .ragged = tensor.ragged,
                  .constant_code = tensor.is_runtime_value ? std::nullopt : tensor.value_code},
        .storage = owner_id,
        .tensor = owner.is_virtual ? std::nullopt : std::optional(owner_id),
    });
  }
}

bool ValueTable::IsAddressable(ValueId id) const {
  const Entry& entry = entries_[id];
  return entry.offset.valid() && std::ranges::all_of(entry.value.dims, &Dim::valid) &&
         std::ranges::all_of(entry.value.strides, &Dim::valid);
}

ValueId ValueTable::AddTemporary(DataType type, Dims dims, Dims strides) {
  if (strides.empty()) strides = ContiguousStrides(dims);
  const ValueId id = size();
  entries_.push_back({.value = {.type = type,
                                .dims = std::move(dims),
                                .strides = std::move(strides),
                                .alignment_bytes = kWorkspaceAlignmentBytes},
                      .storage = id});
  return id;
}

ValueId ValueTable::AddView(ValueId base, Dims dims, Dims strides, const Dim& offset) {
  if (strides.empty()) strides = ContiguousStrides(dims);
  const ValueId id = size();
  entries_.push_back({.value = {.type = (*this)[base].type, .dims = std::move(dims)}});
  Alias(id, base, std::move(strides), offset);
  return id;
}

ValueId ValueTable::AddConstant(DataType type, uint64_t code) {
  const ValueId id = AddTemporary(type, {Dim(1)});
  entries_[id].value.constant_code = code;
  return id;
}

void ValueTable::Alias(ValueId id, ValueId base, Dims strides, const Dim& offset) {
  Entry& entry = entries_[id];
  entry.value.strides = std::move(strides);
  entry.storage = entries_[base].storage;
  entry.offset = entries_[base].offset + offset;
  Align(entry);
}

void ValueTable::SetRaggedMultiplier(ValueId id, int64_t multiplier) {
  if (auto& ragged = entries_[id].value.ragged) ragged->multiplier = multiplier;
}

void ValueTable::MoveToTensor(ValueId storage, TensorId tensor) {
  entries_[storage].tensor = tensor;
  entries_[storage].value.alignment_bytes = entries_[tensor].value.alignment_bytes;
}

void ValueTable::MoveInto(ValueId storage, ValueId base, const Dim& offset) {
  Alias(storage, base, entries_[storage].value.strides, offset);
}

void ValueTable::Realign() {
  for (Entry& entry : entries_) {
    while (entries_[entry.storage].storage != entry.storage) {
      entry.offset = entry.offset + entries_[entry.storage].offset;
      entry.storage = entries_[entry.storage].storage;
    }
    Align(entry);
  }
}

void ValueTable::Align(Entry& entry) const {
  int64_t bytes = entries_[entry.storage].value.alignment_bytes;
  while (bytes > 1 && !FillsMultipleOf(bytes, entry.value.type, entry.offset)) bytes /= 2;
  entry.value.alignment_bytes = bytes;
}

}  // namespace kernelwire
