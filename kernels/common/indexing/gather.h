#pragma once

#include <array>
#include <cstdint>

#include "kernels/common/data_fault.h"
#include "kernels/common/elementwise/element_space.h"
#include "kernels/common/indexing/extent.h"
#include "kernels/common/sub_byte.h"
#include "kernels/common/word.h"

namespace kernelwire {

// An item is a Word of the output or, for a sub-byte type, a group (see sub_byte.h). A bad index
// yields zeros.
class Gather {
 public:
  struct Params {
    TensorRef data;
    TensorRef indices;
    TensorRef output;  // Of the data's type.
    int axis = 0;
    bool wraps_negative = false;
    FaultSink faults;
  };

  Gather(const Params& params, int max_word_bytes)
      : space_(SpaceOf(params)),
        axis_size_(params.data.dim(params.axis)),
        axis_stride_(params.data.stride(params.axis)),
        lowest_index_(params.wraps_negative ? -axis_size_ : 0),
        faults_(params.faults) {
    if (!IsSubByte(params.data.type)) word_ = Word::WidestIn(space_, max_word_bytes, axis_stride_);
    word_.RepeatAlong(space_);
    for (int axis = 0; axis < space_.rank; ++axis) extents_[axis] = Extent(space_.dims[axis]);
  }

  int64_t items() const {
    return CeilDiv(space_.volume, word_.elements * GroupElements(space_.output.type));
  }

  KW_HOST_DEVICE bool writes_float32() const { return space_.output.type == DataType::kFloat32; }

  KW_HOST_DEVICE void operator()(int64_t item) const {
    const ElementSpace::Operand& data = space_.inputs[0];
    const ElementSpace::Operand& output = space_.output;
    if (IsSubByte(output.type)) {
      return WriteGroup(output.data, output.type, space_.volume, item, [&](int64_t element) {
        const int64_t from = Locate(element).from;
        StoreCode(output.data, output.type, element,
                  from < 0 ? 0 : LoadCode(data.data, data.type, from));
      });
    }
    const auto [from, to] = Locate(item * word_.elements);
    if (from >= 0) return word_.Copy(data.data, from, output.data, to);
    for (int repeat = 0; repeat < word_.repeats; ++repeat) {
      const int64_t first = to + repeat * word_.distance * word_.elements;
      for (int i = 0; i < word_.elements; ++i) StoreCode(output.data, output.type, first + i, 0);
    }
  }

 private:
  // Data and indices, each broadcast over the output's dimensions that come from the other.
  static ElementSpace SpaceOf(const Params& params) {
    const int index_axes = params.indices.rank;
    TensorRef data = params.output;
    TensorRef indices = params.output;
    data.data = params.data.data;
    indices.data = params.indices.data;
    indices.type = params.indices.type;
    for (int axis = 0; axis < params.output.rank; ++axis) {
      const int index_axis = axis - params.axis;
      const bool is_indexed = index_axis >= 0 && index_axis < index_axes;
      indices.strides[axis] = is_indexed ? params.indices.stride(index_axis) : 0;
      data.strides[axis] =
          is_indexed ? 0 : params.data.stride(index_axis < 0 ? axis : axis - index_axes + 1);
    }
    return {params.output, std::array{data, indices}};
  }

  struct Offsets {
    int64_t from = 0;  // In the data, or -1 if the index is bad.
    int64_t to = 0;    // In the output.
  };

  KW_HOST_DEVICE Offsets Locate(int64_t element) const {
    const ElementSpace::Operand& indices = space_.inputs[1];
    Offsets offsets;
    int64_t index_offset = 0;
    for (int axis = 0; axis < space_.rank; ++axis) {
      const int64_t coordinate = extents_[axis].Take(element);
      offsets.from += coordinate * space_.inputs[0].strides[axis];
      offsets.to += coordinate * space_.output.strides[axis];
      index_offset += coordinate * indices.strides[axis];
    }
    const int64_t index = LoadIndex(indices.data, indices.type, index_offset);
    if (!faults_.Check(IndexKind::kIndex, index, lowest_index_, axis_size_ - 1))
      return {.from = -1, .to = offsets.to};
    offsets.from += (index < 0 ? index + axis_size_ : index) * axis_stride_;
    return offsets;
  }

  ElementSpace space_;
  std::array<Extent, kMaxRank> extents_;  // Of space_.dims.
  Word word_;
  int64_t axis_size_;
  int64_t axis_stride_;
  int64_t lowest_index_;
  FaultSink faults_;
};

}  // namespace kernelwire
