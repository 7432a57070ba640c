#pragma once

// Brings a tile's scales and zero points, which have any strides, into a table in shared memory.

#include <cstdint>

#include "kernels/common/indexing/extent.h"
#include "kernels/common/matmul.h"
#include "kernels/cuda/matmul/portable/packed_widen.cuh"

namespace kernelwire::cuda::packed {

// The scales or the zero points of a matrix of weights, by group along K and by column.
struct Table {
  explicit Table(const Matrix& matrix)
      : data(matrix.data),
        type(matrix.type),
        group_stride(static_cast<uint32_t>(matrix.rows.stride)),
        column_stride(static_cast<uint32_t>(matrix.columns.stride)),
        block_n(matrix.columns.repeat) {}

  __device__ __forceinline__ int64_t Offset(uint32_t column) const {
    block_n.Take(column);
    return uint64_t{column} * column_stride;
  }

  const void* data;
  DataType type;
  uint32_t group_stride;
  uint32_t column_stride;
  Extent block_n;
};

struct Scales {
  Table scale;
  Table zero_point;
  int group_log2 = 0;
  uint32_t last_group = 0;
  // It turns UINT8 codes into INT8 ones that are 128 less, weights and zero points alike.
  uint32_t flip = 0;
  // Whether the activations' type holds every scale.
  bool fit = true;
};

// What one column's weights in one group stand for.
template <DataType kType>
struct alignas(8) GroupScale {
  // A scale that does not fit is the sum of two bfloat16. Float16 lacks the range for that.
  __device__ __forceinline__ static uint32_t Encode(float scale, bool fits) {
    if (fits) return EncodePair<kType>(scale, scale);
    if (kType == DataType::kFloat16) return __float_as_uint(scale);
    return EncodePair<kType>(scale - __uint_as_float(__float_as_uint(scale) & 0xFFFF0000), 0) |
           (__float_as_uint(scale) & 0xFFFF0000);
  }

  // Either way a weight is rounded once, as if it had been dequantized.
  template <bool kFits>
  __device__ __forceinline__ uint32_t Apply(uint32_t pair) const {
    if constexpr (kFits) {
      return FmaPairs<kType>(pair, scale);
    } else if constexpr (kType == DataType::kBFloat16) {
      const uint32_t rest = FmaPairs<kType>(pair, __byte_perm(scale, 0, 0x1010));
      return FmaPairs<kType>(pair, __byte_perm(scale, 0, 0x3232), rest);
    } else {
      float low = 0;
      float high = 0;
      DecodePair<kType>(pair, low, high);
      return EncodePair<kType>(low * __uint_as_float(scale), high * __uint_as_float(scale));
    }
  }

  uint32_t scale;
  uint32_t zeros;  // For Widen.
};

// The table holds a page of eight groups, and a thread writes one column of it. The next page's
// codes wait in registers, so turning a page seldom waits for memory.
template <DataType kType, int kBits>
class ScaleTable {
 public:
  // The offsets are those of this thread's column.
  __device__ __forceinline__ ScaleTable(const Scales& scales, int64_t scale_offset,
                                        int64_t zero_offset, uint32_t first_k)
      : scales_(scales),
        scale_offset_(scale_offset),
        zero_offset_(zero_offset),
        next_page_((first_k >> scales.group_log2) / kPageGroups * kPageGroups) {
    Fetch();
  }

  // Makes the table cover the step from `k` on. No thread may still be reading it.
  __device__ __forceinline__ void Reach(uint32_t k) {
    if (k >> scales_.group_log2 < next_page_) return;
    Publish();
    has_published_ = true;
    next_page_ += kPageGroups;
    if (next_page_ <= scales_.last_group) Fetch();
    __syncthreads();
  }

  // By column of the tile.
  __device__ __forceinline__ const GroupScale<kType>* Of(uint32_t k) const {
    return Group((k >> scales_.group_log2) % kPageGroups);
  }

 private:
  static constexpr unsigned kPageGroups = kFragmentSize;

  __device__ __forceinline__ static GroupScale<kType>* Group(unsigned group) {
    // The padding keeps a quad's groups in different banks.
    __shared__ __align__(16) GroupScale<kType> page[kPageGroups][kTileColumns + 2];
    return page[group];
  }

  // Groups past the end of K repeat the last.
  __device__ __forceinline__ void Fetch() {
    const auto offset = [&](const Table& table, int i) {
      return min(next_page_ + i, scales_.last_group) * table.group_stride;
    };
    const auto load_scales = [&]<typename Code>(Code) {
      const Code* column = static_cast<const Code*>(scales_.scale.data) + scale_offset_;
      ForEachIndex([&](int i) { scale_codes_[i] = column[offset(scales_.scale, i)]; });
    };
    if (const DataType type = scales_.scale.type; type == DataType::kFloat32) {
      load_scales(uint32_t{});
    } else if (type == DataType::kFloat16 || type == DataType::kBFloat16) {
      load_scales(uint16_t{});
    } else if (type != DataType::kUnset) {
      load_scales(uint8_t{});
    }
    if (scales_.zero_point.type == DataType::kUnset) return;
    constexpr unsigned kPerByte = 8 / kBits;
    const auto* column =
        static_cast<const uint8_t*>(scales_.zero_point.data) + zero_offset_ / kPerByte;
    high_nibbles_ = 0;
    ForEachIndex([&](int i) {
      const uint32_t index = offset(scales_.zero_point, i) + zero_offset_ % kPerByte;
      zero_codes_[i] = column[index / kPerByte];
      high_nibbles_ += index % kPerByte << (4 * i + 2);
    });
  }

  __device__ __forceinline__ void Publish() const {
    using enum DataType;
    const auto write_scales = [&](auto decode) {
      ForEachIndex([&](int i) {
        Group(i)[threadIdx.x].scale =
            GroupScale<kType>::Encode(decode(scale_codes_[i]), scales_.fit);
      });
    };
    if (const DataType type = scales_.scale.type; type == kType) {
      ForEachIndex([&](int i) { Group(i)[threadIdx.x].scale = scale_codes_[i] * 0x10001; });
    } else if (type == kFp8E8M0) {
      write_scales([](uint32_t code) { return Decode<float>(kFp8E8M0, code); });
    } else if (type == kFp8E4M3) {
      write_scales([](uint32_t code) { return Decode<float>(kFp8E4M3, code); });
    } else {
      write_scales([&](uint32_t code) {
        float half = 0;
        float unused = 0;
        DecodePair<kType == kFloat16 ? kBFloat16 : kFloat16>(code, half, unused);
        return type == kUnset ? 1 : type == kFloat32 ? __uint_as_float(code) : half;
      });
    }
    // Without zero points, the first page's stay right.
    if (scales_.zero_point.type == kUnset && has_published_) return;
    ForEachIndex([&](int i) {
      const uint32_t code = zero_codes_[i] >> (high_nibbles_ >> 4 * i & 4) ^ scales_.flip;
      const int zero_point = static_cast<int32_t>(code << (32 - kBits)) >> (32 - kBits);
      Group(i)[threadIdx.x].zeros = grouped::Widener<kType>::template Zeros<kBits>(zero_point);
    });
  }

  const Scales& scales_;
  uint64_t scale_offset_;
  uint64_t zero_offset_;
  uint32_t next_page_;  // Its first group.
  bool has_published_ = false;
  Fragment<uint32_t> scale_codes_ = {};
  Fragment<uint32_t> zero_codes_ = {};  // Whole bytes.
  uint32_t high_nibbles_ = 0;           // Nibble i is the shift of zero point i in its byte.
};

}  // namespace kernelwire::cuda::packed
