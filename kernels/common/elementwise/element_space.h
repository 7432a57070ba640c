#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>

#include "base/data_type.h"
#include "kernels/common/tensor_ref.h"

namespace kernelwire {

inline constexpr int kMaxPointwiseInputs = 6;

// The iteration space of an elementwise op: maps each output element to an element of each input,
// with dimensions coalesced as far as the strides allow. Elements are numbered in the order in
// which the output is stored.
struct ElementSpace {
  struct Operand {
    void* data = nullptr;
    DataType type = DataType::kUnset;
    std::array<int64_t, kMaxRank> strides = {};  // 0 where it is broadcast.
  };

  // The inputs broadcast to the output.
  ElementSpace(const TensorRef& output, std::span<const TensorRef> inputs);

  // Where `operand` holds element number `index`.
  KW_HOST_DEVICE int64_t Offset(const Operand& operand, int64_t index) const {
    int64_t offset = 0;
    for (int axis = 0; axis < rank - 1; ++axis) {
      offset += index % dims[axis] * operand.strides[axis];
      index /= dims[axis];
    }
    return offset + index * operand.strides[rank - 1];
  }

  int rank = 0;                             // At least 1.
  std::array<int64_t, kMaxRank> dims = {};  // The innermost comes first. Past the rank, they are 1.
  int64_t volume = 0;
  Operand output;
  int input_count = 0;
  std::array<Operand, kMaxPointwiseInputs> inputs;

 private:
  using Strides = std::array<int64_t, kMaxPointwiseInputs>;

  void AddOuterAxis(int64_t size, int64_t output_stride, const Strides& input_strides);
};

inline ElementSpace::ElementSpace(const TensorRef& output, std::span<const TensorRef> inputs)
    : volume(output.volume()),
      output{.data = output.data, .type = output.type},
      input_count(static_cast<int>(inputs.size())) {
  dims.fill(1);
  for (int i = 0; i < input_count; ++i)
    this->inputs[i] = {.data = inputs[i].data, .type = inputs[i].type};

  // Axes count from the end, where broadcasting aligns them.
  std::array<int, kMaxRank> axes = {};
  for (int i = 0; i < output.rank; ++i) axes[i] = -1 - i;
  const std::span used(axes.data(), output.rank);
  std::ranges::sort(used, {}, [&](int axis) { return output.stride(axis); });
  for (const int axis : used) {
    if (output.dim(axis) == 1) continue;
    Strides strides = {};
    for (int i = 0; i < input_count; ++i) {
      if (-axis <= inputs[i].rank && inputs[i].dim(axis) != 1) strides[i] = inputs[i].stride(axis);
    }
    AddOuterAxis(output.dim(axis), output.stride(axis), strides);
  }
  if (rank == 0) AddOuterAxis(1, 1, {});
}

inline void ElementSpace::AddOuterAxis(int64_t size, int64_t output_stride,
                                       const Strides& input_strides) {
  const auto continues = [&](const Operand& operand, int64_t stride) {
    return stride == operand.strides[rank - 1] * dims[rank - 1];
  };
  bool merges = rank > 0 && continues(output, output_stride);
  for (int i = 0; i < input_count; ++i) merges = merges && continues(inputs[i], input_strides[i]);
  if (merges) {
    dims[rank - 1] *= size;
    return;
  }
  dims[rank] = size;
  output.strides[rank] = output_stride;
  for (int i = 0; i < input_count; ++i) inputs[i].strides[rank] = input_strides[i];
  ++rank;
}

}  // namespace kernelwire
