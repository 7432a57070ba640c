#pragma once

#include <array>
#include <cstdint>

#include "kernels/common/data_fault.h"
#include "kernels/common/elementwise/element_space.h"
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
  }

  int64_t items() const {
    return CeilDiv(space_.volume, word_.elements * GroupElements(space_.output.type));
  }

  KW_HOST_DEVICE void operator()(int64_t item) const {
    const ElementSpace::Operand& data = space_.inputs[0];
    const ElementSpace::Operand& output = space_.output;
    if (IsSubByte(output.type)) {
      return WriteGroup(output.data, output.type, space_.volume, item, [&](int64_t element) {
        const int64_t from = Source(element);
        StoreCode(output.data, output.type, element,
                  from < 0 ? 0 : LoadCode(data.data, data.type, from));
      });
    }
    const int64_t from = Source(item * word_.elements);
    const int64_t to = space_.Offset(output, item * word_.elements);
    if (from >= 0) return word_.Copy(data.data, from, output.data, to);
    for (int i = 0; i < word_.elements; ++i) StoreCode(output.data, output.type, to + i, 0);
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

  // Where the data holds an element of the output, or -1 if its index is bad.
  KW_HOST_DEVICE int64_t Source(int64_t element) const {
    const ElementSpace::Operand& indices = space_.inputs[1];
    const int64_t index = LoadIndex(indices.data, indices.type, space_.Offset(indices, element));
    const int64_t base = space_.Offset(space_.inputs[0], element);
    if (!faults_.Check(IndexKind::kIndex, index, lowest_index_, axis_size_ - 1)) return -1;
    return base + (index < 0 ? index + axis_size_ : index) * axis_stride_;
  }

  ElementSpace space_;
  Word word_;
  int64_t axis_size_;
  int64_t axis_stride_;
  int64_t lowest_index_;
  FaultSink faults_;
};

}  // namespace kernelwire
