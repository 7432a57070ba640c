#pragma once

#include <cstdint>

#include "kernels/cuda/matmul/hopper/skinny/activations.cuh"
#include "kernels/cuda/matmul/hopper/skinny/config.cuh"
#include "kernels/cuda/matmul/hopper/skinny/numbers.cuh"
#include "kernels/cuda/matmul/hopper/skinny/reduction.cuh"
#include "kernels/cuda/matmul/hopper/skinny/weight_fragment.cuh"
#include "kernels/cuda/tensor_core.cuh"

namespace kernelwire::cuda::hopper {

// One warp's part of a block's tiles. It goes along the depth in steps: Fetch puts all the pieces
// of a step in flight, and Add waits for them.
template <typename Format, typename Shape>
class Multiplier {
 public:
  static constexpr int kWarpBytes = Shape::kLanePieces * Shape::kLoadBytes;
  static constexpr int kStepBytes = Shape::kDepthWarps * kWarpBytes;

  CUTE_DEVICE explicit Multiplier(const SkinnyArguments& arguments) : arguments_(arguments) {}

  CUTE_DEVICE void BeginTile(int tile) {
    const TileColumns columns = arguments_.ColumnsOf<Shape::kHalfColumns>(tile);
    for (int half = 0; half < 2; ++half) first_column_[half] = columns.first[half] + ColumnInHalf();
  }

  // For the step that starts `step_byte` into the columns.
  CUTE_DEVICE void Fetch(uint32_t step_byte) {
    ForEachPiece([&](Piece<Format>& piece, Place place) {
      const Table& values = arguments_.halves[place.half].values;
      // In this order a column's pieces share an address, and differ by constants.
      const uint8_t* first =
          values.data + uint64_t{ColumnOf(place)} * values.column_stride + ByteOf(step_byte, 0);
      piece.template FetchCodes<Shape::kOneRow>(
          first + place.piece * Shape::kLoadBytes,
          ByteOf(step_byte, place.piece) < arguments_.column_bytes);
    });
    if constexpr (Format::kScaling != Scaling::kNone) {
      const auto fetch_scales = [&](auto code) {
        ForEachPiece([&](Piece<Format>& piece, Place place) {
          const Table& scales = arguments_.halves[place.half].scales;
          piece.template FetchScale<decltype(code)>(scales.data +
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

  CUTE_DEVICE void Add(uint32_t step_byte, const SkinnyRows<Format, Shape>& a) {
    if constexpr (Format::kScaling != Scaling::kNone) {
      VisitDecoder(arguments_.scale_type, [&](auto decode) {
        ForEachPiece([&](Piece<Format>& piece, Place) { piece.DecodeScale(decode); });
      });
    }
    // Two copies keep the zero points' loads and registers out of the usual case.
    if constexpr (Format::kWeightType == DataType::kInt4) {
      if (arguments_.halves[0].zero_points.data != nullptr) {
        return AddWith(step_byte, a, [&](Place place) {
          const Table& table = arguments_.halves[place.half].zero_points;
          const uint32_t nibble = EntryOf(table, step_byte, place);
          return Piece<Format>::Zeros(table.data[nibble / 2] >> nibble % 2 * 4);
        });
      }
    }
    AddWith(step_byte, a, [](Place) { return Piece<Format>::Zeros(0); });
  }

  // Also clears the sums for the next tile.
  CUTE_DEVICE void Publish(PartialSums<Shape>& partial) {
#pragma unroll
    for (int i = 0; i < 2 * Shape::kLaneColumns; ++i) {
      const int half = i % 2;
      const int column = half * Shape::kHalfColumns + ColumnInHalf() + i / 2 * Shape::kLoadColumns;
      auto& sums = sums_[i / 2][half];
      if constexpr (Shape::kOneRow) {
        // The diagonal is in lanes 0, 4, 9, 13, 18, 22, 27 and 31.
        float sum = (threadIdx.x & 4) == 0 ? sums[0][0] : sums[0][1];
#pragma unroll
        for (const int lanes : {4, 9, 18}) sum += __shfl_xor_sync(~0U, sum, lanes);
        if (Lane() == 0) partial.rows[0].sums[DepthWarp()][column] = sum;
      } else {
#pragma unroll
        for (int j = 0; j < 2 * Shape::kRowGroups; ++j) {
          const int row = j / 2 * 8 + threadIdx.x % 4 * 2 + j % 2;
          partial.rows[row].sums[DepthWarp()][column] = sums[j / 2][j % 2];
        }
      }
      for (auto& group : sums) group[0] = group[1] = 0;
    }
  }

 private:
  // Which of a lane's pieces.
  struct Place {
    int piece;
    int column;
    int half;
  };
  // By half, group of eight rows, and this lane's two rows of the group.
  using ColumnSums = float[2][Shape::kRowGroups][2];

  template <typename Visit>
  CUTE_DEVICE void ForEachPiece(Visit visit) {
#pragma unroll
    for (int i = 0; i < 2 * Shape::kLaneColumns * Shape::kLanePieces; ++i) {
      const Place place = {.piece = i % Shape::kLanePieces,
                           .column = i / Shape::kLanePieces % Shape::kLaneColumns,
                           .half = i / Shape::kLanePieces / Shape::kLaneColumns};
      visit(pieces_[place.piece][place.column][place.half], place);
    }
  }

  CUTE_DEVICE static uint32_t DepthWarp() { return threadIdx.x / 32 % Shape::kDepthWarps; }
  CUTE_DEVICE static uint32_t ColumnInHalf() {
    const uint32_t set = threadIdx.x % Shape::kThreads / (32 * Shape::kDepthWarps);
    return set * Shape::kWarpColumns + threadIdx.x % 32 / Shape::kLanesAlongDepth;
  }
  CUTE_DEVICE uint32_t ColumnOf(Place place) const {
    return first_column_[place.half] + place.column * Shape::kLoadColumns;
  }
  CUTE_DEVICE static uint32_t ByteOf(uint32_t step_byte, int piece) {
    return step_byte + DepthWarp() * kWarpBytes + piece * Shape::kLoadBytes +
           threadIdx.x % Shape::kLanesAlongDepth * kPieceBytes;
  }
  // A lane past the column's end may share a sum with one that is not, so it needs the scale too.
  CUTE_DEVICE uint32_t EntryOf(const Table& table, uint32_t step_byte, Place place) const {
    const uint32_t byte = min(ByteOf(step_byte, place.piece), arguments_.column_bytes - 1);
    return ColumnOf(place) * table.column_stride +
           (byte >> arguments_.scale_shift) * table.block_stride;
  }

  template <typename ZerosOf>
  CUTE_DEVICE void AddWith(uint32_t step_byte, const SkinnyRows<Format, Shape>& a,
                           ZerosOf zeros_of) {
    // All of a's loads start before the first product waits for its weights.
    uint4 rows[Shape::kLanePieces][Format::kVectors][Shape::kRowGroups];
#pragma unroll
    for (int i = 0; i < Shape::kLanePieces * Format::kVectors * Shape::kRowGroups; ++i) {
      const int group = i % Shape::kRowGroups;
      const int vector = i / Shape::kRowGroups % Format::kVectors;
      const int piece = i / Shape::kRowGroups / Format::kVectors;
      const uint32_t byte = ByteOf(step_byte, piece);
      const uint4* from = a.Find(group, byte / kPieceBytes * Format::kVectors + vector);
      rows[piece][vector][group] =
          Piece<Format>::Arrange(byte < arguments_.column_bytes ? *from : uint4{});
    }
#pragma unroll
    for (int i = 0; i < Shape::kLanePieces * Shape::kLaneColumns; ++i) {
      const int piece = i / Shape::kLaneColumns;
      const int column = i % Shape::kLaneColumns;
      const uint32_t zeros[] = {zeros_of({piece, column, 0}), zeros_of({piece, column, 1})};
      AddColumn(pieces_[piece][column], zeros, rows[piece], sums_[column]);
    }
  }

  CUTE_DEVICE static void AddColumn(const Piece<Format> (&pieces)[2], const uint32_t (&zeros)[2],
                                    const uint4 (&rows)[Format::kVectors][Shape::kRowGroups],
                                    ColumnSums& sums) {
    ColumnSums unscaled = {};
    ColumnSums& to = Format::kScaling == Scaling::kSums ? unscaled : sums;
#pragma unroll
    for (int vector = 0; vector < Format::kVectors; ++vector) {
      const uint4 upper = pieces[0].Widen(vector, zeros[0]);
      const uint4 lower = pieces[1].Widen(vector, zeros[1]);
#pragma unroll
      for (int group = 0; group < Shape::kRowGroups; ++group) {
        const uint4 row = rows[vector][group];
        MultiplyAdd<Format::kType>({upper.x, lower.x, upper.y, lower.y}, row.x, row.y, to[0][group],
                                   to[1][group]);
        MultiplyAdd<Format::kType>({upper.z, lower.z, upper.w, lower.w}, row.z, row.w, to[0][group],
                                   to[1][group]);
      }
    }
    if constexpr (Format::kScaling == Scaling::kSums) {
#pragma unroll
      for (int i = 0; i < 4 * Shape::kRowGroups; ++i) {
        const int half = i % 2;
        sums[half][i / 4][i / 2 % 2] += pieces[half].scale() * unscaled[half][i / 4][i / 2 % 2];
      }
    }
  }

  const SkinnyArguments& arguments_;
  uint32_t first_column_[2];  // This lane's, in each half.
  Piece<Format> pieces_[Shape::kLanePieces][Shape::kLaneColumns][2];
  ColumnSums sums_[Shape::kLaneColumns] = {};
};

}  // namespace kernelwire::cuda::hopper
