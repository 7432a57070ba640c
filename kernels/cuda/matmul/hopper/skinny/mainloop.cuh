#pragma once

#include <cstdint>

#include "kernels/cuda/matmul/hopper/numbers.cuh"
#include "kernels/cuda/matmul/hopper/skinny/config.cuh"
#include "kernels/cuda/matmul/hopper/skinny/reduction.cuh"
#include "kernels/cuda/matmul/hopper/skinny/weight_fragment.cuh"
#include "kernels/cuda/tensor_core.cuh"

namespace kernelwire::cuda::hopper {

// One warp's part of a block's tiles. It goes along K in steps: Fetch puts all the fragments
// of a step in flight, and Add waits for them.
template <typename Format, typename Shape>
class Mainloop {
  using Widener = Format::Widener;

 public:
  static constexpr int kWarpBytes = Shape::kLaneFragments * Shape::kLoadBytes;
  static constexpr int kStepBytes = Shape::kWarps * kWarpBytes;

  CUTE_DEVICE explicit Mainloop(const SkinnyArguments& arguments) : arguments_(arguments) {}

  CUTE_DEVICE void BeginTile(int tile) {
    const TileColumns columns = arguments_.ColumnsOf<Shape::kHalfColumns>(tile);
    for (int half = 0; half < 2; ++half) first_column_[half] = columns.first[half] + ColumnInHalf();
  }

  // For the step that starts `step_byte` into the columns.
  CUTE_DEVICE void Fetch(uint32_t step_byte) {
    ForEachFragment([&](WeightFragment<Format>& fragment, Place place) {
      const Table& values = arguments_.halves[place.half].values;
      // In this order a column's fragments share an address, and differ by constants.
      const uint8_t* first =
          values.data + uint64_t{ColumnOf(place)} * values.column_stride + ByteOf(step_byte, 0);
      fragment.FetchCodes(first + place.fragment * Shape::kLoadBytes,
                          ByteOf(step_byte, place.fragment) < arguments_.column_bytes);
    });
    if constexpr (Format::kScaling != Scaling::kNone) {
      const auto fetch_scales = [&](auto code) {
        ForEachFragment([&](WeightFragment<Format>& fragment, Place place) {
          const Table& scales = arguments_.halves[place.half].scales;
          fragment.template FetchScale<decltype(code)>(scales.data +
                                                       EntryOf(scales, step_byte, place));
        });
      };
      const DataType type = arguments_.scale_type;
      if (type == DataType::kFloat16 || type == DataType::kBFloat16) {
        fetch_scales(uint16_t{});
      } else if (type == DataType::kFloat32) {
        fetch_scales(uint32_t{});
      } else if (type != DataType::kUnset) {
        fetch_scales(uint8_t{});
      }
    }
  }

  CUTE_DEVICE void Add(uint32_t step_byte) {
    if constexpr (Format::kScaling != Scaling::kNone) {
      VisitDecoder(arguments_.scale_type, [&](auto decode) {
        ForEachFragment(
            [&](WeightFragment<Format>& fragment, Place) { fragment.DecodeScale(decode); });
      });
    }
    // Two copies keep the zero points' loads and registers out of the usual case.
    if constexpr (Format::kWeightType == DataType::kInt4) {
      if (arguments_.halves[0].zero_points.data != nullptr) {
        return AddWith(step_byte, [&](Place place) {
          const Table& table = arguments_.halves[place.half].zero_points;
          const uint32_t nibble = EntryOf(table, step_byte, place);
          return Widener::WithZeroCode(table.data[nibble / 2] >> nibble % 2 * 4);
        });
      }
    }
    AddWith(step_byte, [](Place) { return Widener(); });
  }

  // Also clears the accumulators for the next tile.
  CUTE_DEVICE void Publish(WarpAccumulators<Shape>& partial) {
#pragma unroll
    for (int i = 0; i < 2 * Shape::kLaneColumns; ++i) {
      const int half = i % 2;
      const int column = half * Shape::kHalfColumns + ColumnInHalf() + i / 2 * Shape::kLoadColumns;
      auto& accumulators = accumulators_[i / 2][half];
#pragma unroll
      for (int j = 0; j < 2 * Shape::kRowGroups; ++j) {
        const int row = j / 2 * 8 + threadIdx.x % 4 * 2 + j % 2;
        partial.rows[row].accumulators[Warp()][column] =
            accumulators[j / 2][j % 2] * Widener::kDivisor;
      }
      for (auto& group : accumulators) group[0] = group[1] = 0;
    }
  }

 private:
  // Which of a lane's fragments.
  struct Place {
    int fragment;
    int column;
    int half;
  };
  // By half, group of eight rows, and this lane's two rows of the group.
  using ColumnAccumulators = float[2][Shape::kRowGroups][2];

  template <typename Visit>
  CUTE_DEVICE void ForEachFragment(Visit visit) {
#pragma unroll
    for (int i = 0; i < 2 * Shape::kLaneColumns * Shape::kLaneFragments; ++i) {
      const Place place = {.fragment = i % Shape::kLaneFragments,
                           .column = i / Shape::kLaneFragments % Shape::kLaneColumns,
                           .half = i / Shape::kLaneFragments / Shape::kLaneColumns};
      visit(fragments_[place.fragment][place.column][place.half], place);
    }
  }

  CUTE_DEVICE static uint32_t ColumnInHalf() { return Lane() / 4; }
  CUTE_DEVICE uint32_t ColumnOf(Place place) const {
    return first_column_[place.half] + place.column * Shape::kLoadColumns;
  }
  CUTE_DEVICE static uint32_t ByteOf(uint32_t step_byte, int fragment) {
    return step_byte + Warp() * kWarpBytes + fragment * Shape::kLoadBytes +
           threadIdx.x % 4 * kFragmentBytes;
  }
  // A lane past the column's end may share a sum with one that is not, so it needs the scale too.
  CUTE_DEVICE uint32_t EntryOf(const Table& table, uint32_t step_byte, Place place) const {
    const uint32_t byte = min(ByteOf(step_byte, place.fragment), arguments_.column_bytes - 1);
    const int shift = BitsOf(Format::kWeightType) == 8 ? table.column_shift : 0;
    return (ColumnOf(place) >> shift) * table.column_stride +
           (byte >> arguments_.scale_shift) * table.block_stride;
  }

  // Eight elements of this lane's row of a group, through L1. Rows past the last repeat it.
  CUTE_DEVICE const uint4* FindRow(int group, uint32_t vector) const {
    const Linear& linear = arguments_.linear;
    const int row = min(group * 8 + Lane() / 4, static_cast<int>(linear.rows) - 1);
    return static_cast<const uint4*>(linear.a.data) + row * (linear.a.stride / 8) + vector;
  }

  template <typename WidenerOf>
  CUTE_DEVICE void AddWith(uint32_t step_byte, WidenerOf widener_of) {
    // All of a's loads start before the first product waits for its weights.
    uint4 rows[Shape::kLaneFragments][Format::kVectors][Shape::kRowGroups];
#pragma unroll
    for (int i = 0; i < Shape::kLaneFragments * Format::kVectors * Shape::kRowGroups; ++i) {
      const int group = i % Shape::kRowGroups;
      const int vector = i / Shape::kRowGroups % Format::kVectors;
      const int fragment = i / Shape::kRowGroups / Format::kVectors;
      const uint32_t byte = ByteOf(step_byte, fragment);
      const uint4* from = FindRow(group, byte / kFragmentBytes * Format::kVectors + vector);
      rows[fragment][vector][group] =
          Widener::Permute(byte < arguments_.column_bytes ? *from : uint4{});
    }
#pragma unroll
    for (int i = 0; i < Shape::kLaneFragments * Shape::kLaneColumns; ++i) {
      const int fragment = i / Shape::kLaneColumns;
      const int column = i % Shape::kLaneColumns;
      const Widener wideners[] = {widener_of({fragment, column, 0}),
                                  widener_of({fragment, column, 1})};
      AddColumn(fragments_[fragment][column], wideners, rows[fragment], accumulators_[column]);
    }
  }

  CUTE_DEVICE static void AddColumn(const WeightFragment<Format> (&fragments)[2],
                                    const Widener (&wideners)[2],
                                    const uint4 (&rows)[Format::kVectors][Shape::kRowGroups],
                                    ColumnAccumulators& accumulators) {
    ColumnAccumulators unscaled = {};
    ColumnAccumulators& to = Format::kScaling == Scaling::kAccumulators ? unscaled : accumulators;
#pragma unroll
    for (int vector = 0; vector < Format::kVectors; ++vector) {
      const uint4 upper = fragments[0].Widen(vector, wideners[0]);
      const uint4 lower = fragments[1].Widen(vector, wideners[1]);
#pragma unroll
      for (int group = 0; group < Shape::kRowGroups; ++group) {
        const uint4 row = rows[vector][group];
        MultiplyAdd<Format::kType>({upper.x, lower.x, upper.y, lower.y}, row.x, row.y, to[0][group],
                                   to[1][group]);
        MultiplyAdd<Format::kType>({upper.z, lower.z, upper.w, lower.w}, row.z, row.w, to[0][group],
                                   to[1][group]);
      }
    }
    if constexpr (Format::kScaling == Scaling::kAccumulators) {
#pragma unroll
      for (int i = 0; i < 4 * Shape::kRowGroups; ++i) {
        const int half = i % 2;
        accumulators[half][i / 4][i / 2 % 2] +=
            fragments[half].scale() * unscaled[half][i / 4][i / 2 % 2];
      }
    }
  }

  const SkinnyArguments& arguments_;
  uint32_t first_column_[2];  // This lane's, in each half.
  WeightFragment<Format> fragments_[Shape::kLaneFragments][Shape::kLaneColumns][2];
  ColumnAccumulators accumulators_[Shape::kLaneColumns] = {};
};

}  // namespace kernelwire::cuda::hopper
