#pragma once

// What one thread takes through the epilogue at a time: two sides of four adjacent columns, in a
// few rows. The sides are a gate and its `up`, or the columns that RoPE mixes, or else unrelated.

#include <cstdint>

#include "kernels/cuda/matmul/hopper/heads.cuh"
#include "kernels/cuda/matmul/hopper/numbers.cuh"
#include "kernels/cuda/matmul/hopper/swap_ab/config.cuh"

namespace kernelwire::cuda::hopper::swap_ab {

inline constexpr int kSideColumns = 4;
inline constexpr int kPatchColumns = 2 * kSideColumns;

template <typename Config>
class Patch {
  static constexpr DataType kType = Config::kType;

 public:
  // Tall tiles take several rows at once, so that their loads overlap.
  static constexpr int kRows = Config::kRows > 128 ? 2 : 1;

  CUTE_DEVICE Patch(const Arguments& arguments, int tile_column)
      : arguments_(arguments), linear_(arguments.linear), tile_column_(tile_column) {}

  // Of a side's first column in the tile.
  CUTE_DEVICE int index(int side) const { return index_ + side * distance_; }

  // Becomes patch `number` of every `step`-th row of c from `first` on, as far as they come before
  // `end`. It starts the loads that need no sums, and does not wait for them.
  CUTE_DEVICE void Begin(int number, int first, int step, int end) {
    Place(number);
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      rows_[row] = row == 0 || first + row * step < end ? first + row * step : first;
    }
    for (auto& side : sides_) {
      for (float& x : side) x = 0;
    }
    if (linear_.residual.data != nullptr) {
      ForEachStored([&](int row, int side) {
        residuals_[row][side] =
            VectorAt(linear_.residual, rows_[row] * linear_.residual.stride, side);
      });
    }
    if (HasHeads()) [[unlikely]]
      indices_.Fetch(linear_, rows_[0], column(0));
  }

  // Of c. Those that it lacks repeat the first.
  CUTE_DEVICE int row(int i) const { return rows_[i]; }

  CUTE_DEVICE void Add(int row, int side, float4 terms) {
    float* x = &sides_[side][row * kSideColumns];
    x[0] += terms.x;
    x[1] += terms.y;
    x[2] += terms.z;
    x[3] += terms.w;
  }

  CUTE_DEVICE void Write() {
    if (arguments_.activation.kind != Activation::kNone) [[unlikely]] {
      arguments_.activation.ApplyTo(sides_[0]);
      if (!arguments_.gated) arguments_.activation.ApplyTo(sides_[1]);
    }
    if (arguments_.gated) {
#pragma unroll
      for (int i = 0; i < kRows * kSideColumns; ++i) sides_[0][i] *= sides_[1][i];
    }
    if (linear_.residual.data != nullptr) {
      ForEachStored([&](int row, int side) {
        float4 terms;
        DecodePair<kType>(residuals_[row][side].x, terms.x, terms.y);
        DecodePair<kType>(residuals_[row][side].y, terms.z, terms.w);
        Add(row, side, terms);
      });
    }
    Store(linear_.c, 0, linear_.c.stride);
    if (HasHeads()) [[unlikely]]
      WriteHeads();
  }

 private:
  CUTE_DEVICE bool HasHeads() const { return kRows == 1 && linear_.head_dim != 0; }

  // With heads, both sides lie in the same one.
  CUTE_DEVICE void Place(int number) {
    index_ = number * kPatchColumns;
    distance_ = kSideColumns;
    if (linear_.head_dim == 0) {
      index_ /= 2;
      distance_ = arguments_.tiling.columns() / 2;
    } else if (arguments_.split_pairs != 0) {
      const int pair = arguments_.head_dim.rem(index_) / 2;
      if (pair >= arguments_.split_pairs) return;
      index_ -= pair;
      distance_ = arguments_.split_pairs;
    }
  }

  CUTE_DEVICE int column(int side) const { return tile_column_ + index(side); }

  // Calls visit(row, side) for what c has of the patch.
  template <typename Visit>
  CUTE_DEVICE void ForEachStored(Visit visit) const {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      if (column(side) >= linear_.columns || (side == 1 && arguments_.gated)) continue;
#pragma unroll
      for (int row = 0; row < kRows; ++row) visit(row, side);
    }
  }

  CUTE_DEVICE uint2& VectorAt(const Rows& rows, int64_t row_offset, int side) const {
    return *reinterpret_cast<uint2*>(static_cast<uint16_t*>(rows.data) + row_offset + column(side));
  }

  CUTE_DEVICE void Store(const Rows& to, int64_t offset, int64_t row_stride) const {
    ForEachStored([&](int row, int side) {
      const float* x = &sides_[side][row * kSideColumns];
      VectorAt(to, offset + rows_[row] * row_stride, side) = {EncodePair<kType>(x[0], x[1]),
                                                              EncodePair<kType>(x[2], x[3])};
    });
  }

  // RoPE and the cache appends. The angles are on their way while the pages are looked up.
  CUTE_DEVICE void WriteHeads() {
    const Rotation& rotation = linear_.rotation;
    const int in_head = arguments_.head_dim.rem(column(0));
    const int angle = in_head < arguments_.split_pairs ? in_head : in_head / 2;
    const bool turns = indices_.Turns(linear_, column(0), angle);
    uint32_t cosines[kSideColumns], sines[kSideColumns];
    if (turns) {
#pragma unroll
      for (int i = 0; i < kSideColumns; ++i) {
        cosines[i] = FetchCode(rotation.cos, indices_.position * rotation.cos.stride + angle + i);
        sines[i] = FetchCode(rotation.sin, indices_.position * rotation.sin.stride + angle + i);
      }
    }
    const int64_t slots[] = {indices_.Slot(linear_, 0, rows_[0], column(0)),
                             indices_.Slot(linear_, 1, rows_[0], column(0))};
    const auto append = [&](bool rotated) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const CacheWrite& to = linear_.appends[i];
        if (slots[i] >= 0 && to.rotated == rotated)
          Store(to.cache, slots[i] - to.heads.first_column, 0);
      }
    };
    append(/*rotated=*/false);
    if (!IsIn(rotation.heads, column(0))) return;
    if (turns) Rotate(cosines, sines);
    Store(rotation.y, -rotation.heads.first_column, rotation.y.stride);
    append(/*rotated=*/true);
  }

  CUTE_DEVICE void Rotate(const uint32_t (&cosines)[kSideColumns],
                          const uint32_t (&sines)[kSideColumns]) {
    const Rotation& rotation = linear_.rotation;
#pragma unroll
    for (int i = 0; i < kSideColumns; ++i) {
      const float cos = Decode(rotation.cos, cosines[i]);
      const float sin = Decode(rotation.sin, sines[i]);
      const auto turn = [&](float& x, float& y) {
        const float turned = x * cos - y * sin;
        y = y * cos + x * sin;
        x = turned;
      };
      if (rotation.interleaved) {
        turn(sides_[i / 2][i % 2 * 2], sides_[i / 2][i % 2 * 2 + 1]);
      } else {
        turn(sides_[0][i], sides_[1][i]);
      }
    }
  }

  const Arguments& arguments_;
  const Linear& linear_;
  const int tile_column_;
  int index_ = 0;
  int distance_ = 0;
  int rows_[kRows] = {};
  HeadIndices indices_;
  float sides_[2][kRows * kSideColumns] = {};
  uint2 residuals_[kRows][2] = {};
};

}  // namespace kernelwire::cuda::hopper::swap_ab
