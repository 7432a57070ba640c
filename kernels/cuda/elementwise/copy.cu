#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <utility>

#include "kernels/common/indexing/extent.h"
#include "kernels/common/word.h"
#include "kernels/cuda/elementwise/copy.h"
#include "kernels/cuda/for_each.cuh"
#include "kernels/cuda/rowwise/packed.cuh"

namespace kernelwire::cuda {
namespace {

constexpr int kTileSize = 64;
constexpr int kTileThreads = 256;

// The elements of a copy in steps of a word or a tile, the innermost dimension first.
struct Steps {
  struct Axis {
    Extent size;
    int64_t from_stride = 0;
    int64_t to_stride = 0;
  };
  struct Place {
    int64_t from = 0;
    int64_t to = 0;
    std::array<int64_t, 2> corner = {};  // In the first two dimensions.
  };

  // A step has `lengths` elements along the first two dimensions.
  Steps(const ElementSpace& space, std::array<int, 2> lengths)
      : from(space.inputs[0].data), to(space.output.data), rank(space.rank), lengths(lengths) {
    for (int axis = 0; axis < rank; ++axis) {
      const int length = axis < 2 ? lengths[axis] : 1;
      axes[axis] = {Extent(CeilDiv(space.dims[axis], length)),
                    space.inputs[0].strides[axis] * length, space.output.strides[axis] * length};
      count *= axes[axis].size.size();
    }
  }

  __device__ Place Locate(int64_t step) const {
    Place place;
    const auto take = [&](int axis) {
      const int64_t coordinate = axes[axis].size.Take(step);
      place.from += coordinate * axes[axis].from_stride;
      place.to += coordinate * axes[axis].to_stride;
      return coordinate;
    };
    ForEachIndex<2>([&](int axis) { place.corner[axis] = take(axis) * lengths[axis]; });
#pragma unroll 1
    for (int axis = 2; axis < rank; ++axis) take(axis);
    return place;
  }

  const void* from;
  void* to;
  int rank;
  std::array<int, 2> lengths;
  int64_t count = 1;
  std::array<Axis, kMaxRank> axes;
};

struct CopyWords {
  int64_t items() const { return steps.count; }
  __device__ bool writes_float32() const { return type == DataType::kFloat32; }

  __device__ void operator()(int64_t item) const {
    const Steps::Place place = steps.Locate(item);
    word.Copy(steps.from, place.from, steps.to, place.to);
  }

  DataType type;
  Word word;
  Steps steps;
};

// A copy of a matrix whose rows are whole aligned words of 16 bytes, counted in those.
struct WordMatrix {
  static std::optional<WordMatrix> Of(const ElementSpace& space) {
    const Word word = Word::WidestIn(space, sizeof(uint4));
    const int64_t words = space.volume / word.elements;
    const bool suits = space.rank <= 2 && word.elements * word.element_bytes == sizeof(uint4) &&
                       words < Extent::kSmallIndices;
    if (!suits) return std::nullopt;
    return WordMatrix{.from = static_cast<const uint4*>(space.inputs[0].data),
                      .to = static_cast<uint4*>(space.output.data),
                      .from_stride = space.inputs[0].strides[1] / word.elements,
                      .to_stride = space.output.strides[1] / word.elements,
                      .columns = Extent(space.dims[0] / word.elements),
                      .words = static_cast<uint32_t>(words)};
  }

  const uint4* from = nullptr;
  uint4* to = nullptr;
  int64_t from_stride = 0;
  int64_t to_stride = 0;
  Extent columns;
  uint32_t words = 0;
};

// Some of those for one launch. Each has its own blocks, up to its end.
struct WordMatrices {
  static constexpr int kMost = 4;
  static constexpr int kThreads = 128;
  static constexpr int kWordsPerThread = 2;

  void Add(const WordMatrix& matrix) {
    blocks += CeilDiv(matrix.words, kThreads * kWordsPerThread);
    matrices[count] = matrix;
    ends[count++] = blocks;
  }

  int count = 0;
  unsigned blocks = 0;
  bool are_float32 = false;
  std::array<unsigned, kMost> ends = {};
  std::array<WordMatrix, kMost> matrices;
};

__global__ void __launch_bounds__(WordMatrices::kThreads)
    CopyMatrices(const __grid_constant__ WordMatrices all) {
  FollowEarlierKernels(all.are_float32);
  ForEachIndex<WordMatrices::kMost>([&](int which) {
    const unsigned first_block = which == 0 ? 0 : all.ends[which - 1];
    if (blockIdx.x < first_block || blockIdx.x >= all.ends[which]) return;
    const WordMatrix& matrix = all.matrices[which];
    constexpr int kWords = WordMatrices::kWordsPerThread;
    const auto for_each_word = [&](auto visit) {
      ForEachIndex<kWords>([&](int i) {
        uint32_t row =
            ((blockIdx.x - first_block) * kWords + i) * WordMatrices::kThreads + threadIdx.x;
        const bool exists = row < matrix.words;
        const uint32_t column = matrix.columns.Take(row);
        if (exists) visit(i, row, column);
      });
    };
    std::array<uint4, kWords> words = {};
    for_each_word([&](int i, uint32_t row, uint32_t column) {
      words[i] = matrix.from[row * matrix.from_stride + column];
    });
    for_each_word([&](int i, uint32_t row, uint32_t column) {
      matrix.to[row * matrix.to_stride + column] = words[i];
    });
  });
}

// In both transposes the output is contiguous along dimension 0, and the input along dimension 1.
struct Transposed {
  explicit Transposed(const ElementSpace& space)
      : columns(space.dims[0]),
        rows(space.dims[1]),
        column_stride(space.inputs[0].strides[0]),
        row_stride(space.output.strides[1]) {}

  int64_t columns;
  int64_t rows;
  int64_t column_stride;  // Of the input.
  int64_t row_stride;     // Of the output.
};

// For aligned operands. A thread loads a square of elements as vectors, and stores it as the
// vectors across those. Eight neighbours read a cache line together, and every eighth write one.
template <typename Code>
struct TransposeSquares {
  static constexpr int kSize = std::min<int>(kMaxWordBytes / sizeof(Code), 8);
  static constexpr int kNeighbours = 8;
  using Vector = Words<kSize * sizeof(Code)>;

  static bool Suits(const ElementSpace& space) {
    const ElementSpace::Operand& input = space.inputs[0];
    const auto addresses =
        reinterpret_cast<uintptr_t>(input.data) | reinterpret_cast<uintptr_t>(space.output.data);
    uint64_t counts = addresses / sizeof(Code) | space.dims[0] | space.dims[1] | input.strides[0] |
                      space.output.strides[1];
    for (int axis = 2; axis < space.rank; ++axis)
      counts |= input.strides[axis] | space.output.strides[axis];
    return counts % kSize == 0;
  }

  int64_t items() const { return steps.count * kNeighbours; }

  __device__ void operator()(int64_t item) const {
    const Steps::Place place = steps.Locate(static_cast<uint64_t>(item) / kNeighbours);
    const int row = static_cast<int>(item & (kNeighbours - 1)) * kSize;
    if (place.corner[1] + row >= shape.rows) return;
    const Code* from = static_cast<const Code*>(steps.from) + place.from + row;
    Code* to = static_cast<Code*>(steps.to) + place.to + row * shape.row_stride;
    std::array<Vector, kSize> columns;
    ForEachIndex<kSize>([&](int i) {
      columns[i] = *reinterpret_cast<const Vector*>(from + i * shape.column_stride);
    });
    ForEachIndex<kSize>([&](int i) {
      std::array<Code, kSize> codes;
      ForEachIndex<kSize>(
          [&](int j) { codes[j] = std::bit_cast<std::array<Code, kSize>>(columns[j])[i]; });
      std::bit_cast<Vector>(codes).WriteTo(to + i * shape.row_stride);
    });
  }

  Transposed shape;
  Steps steps;
};

// For any others. Each tile passes through shared memory, so that both sides are coalesced.
template <typename Code>
__global__ void __launch_bounds__(kTileThreads)
    TransposeTiles(const __grid_constant__ Transposed shape, const __grid_constant__ Steps tiles) {
  // The padding puts a column's codes in different banks.
  __shared__ Code tile[kTileSize][kTileSize + (sizeof(Code) < 4 ? 4 / sizeof(Code) : 1)];
  constexpr int kLinesPerPass = kTileThreads / kTileSize;
  constexpr int kPasses = kTileSize / kLinesPerPass;
  const int along = static_cast<int>(threadIdx.x % kTileSize);
  const int first_line = static_cast<int>(threadIdx.x / kTileSize);
  const auto line_of = [&](int pass) { return first_line + pass * kLinesPerPass; };
  FollowEarlierKernels(sizeof(Code) == sizeof(float));

  for (int64_t index = blockIdx.x; index < tiles.count; index += gridDim.x) {
    const Steps::Place place = tiles.Locate(index);
    const int width = static_cast<int>(min(shape.columns - place.corner[0], int64_t{kTileSize}));
    const int height = static_cast<int>(min(shape.rows - place.corner[1], int64_t{kTileSize}));
    const Code* from = static_cast<const Code*>(tiles.from) + place.from +
                       first_line * shape.column_stride + along;
    Code* to = static_cast<Code*>(tiles.to) + place.to + first_line * shape.row_stride + along;

    std::array<Code, kPasses> codes;
    ForEachIndex<kPasses>([&](int pass) {
      codes[pass] = line_of(pass) < width && along < height ? *from : Code{};
      from += kLinesPerPass * shape.column_stride;
    });
    ForEachIndex<kPasses>([&](int pass) { tile[line_of(pass)][along] = codes[pass]; });
    __syncthreads();
    ForEachIndex<kPasses>([&](int pass) {
      if (line_of(pass) < height && along < width) *to = tile[along][line_of(pass)];
      to += kLinesPerPass * shape.row_stride;
    });
    __syncthreads();
  }
}

// If tiles would pay, makes dimension 1 the one along which the input is contiguous.
bool ArrangeForTiles(ElementSpace& space) {
  constexpr int64_t kLeastSize = kTileSize / 4;
  ElementSpace::Operand& input = space.inputs[0];
  if (space.output.strides[0] != 1 || input.strides[0] <= 1 || space.dims[0] < kLeastSize)
    return false;
  for (int axis = 1; axis < space.rank; ++axis) {
    if (input.strides[axis] != 1 || space.dims[axis] < kLeastSize) continue;
    std::swap(space.dims[1], space.dims[axis]);
    std::swap(input.strides[1], input.strides[axis]);
    std::swap(space.output.strides[1], space.output.strides[axis]);
    return true;
  }
  return false;
}

template <typename Code>
cudaError_t Transpose(const ElementSpace& space, LaunchSite site) {
  using Squares = TransposeSquares<Code>;
  if (Squares::Suits(space)) {
    const Steps steps(space, {Squares::kSize, Squares::kSize * Squares::kNeighbours});
    return ForEach(Squares{Transposed(space), steps}, site);
  }
  const Steps tiles(space, {kTileSize, kTileSize});
  return LaunchOverlapped<TransposeTiles<Code>>({BlocksFor(tiles.count, 1), kTileThreads}, site,
                                                Transposed(space), tiles);
}

}  // namespace

cudaError_t LaunchCopy(ElementSpace space, LaunchSite site) {
  if (space.volume == 0) return cudaSuccess;
  if (!ArrangeForTiles(space)) {
    Word word = Word::WidestIn(space, kMaxWordBytes);
    word.RepeatAlong(space);
    return ForEach(CopyWords{space.output.type, word, Steps(space, {word.elements, 1})}, site);
  }
  switch (BitsOf(space.output.type)) {
    case 8:
      return Transpose<uint8_t>(space, site);
    case 16:
      return Transpose<uint16_t>(space, site);
    case 32:
      return Transpose<uint32_t>(space, site);
    default:
      return Transpose<uint64_t>(space, site);
  }
}

cudaError_t LaunchCopies(std::span<const ElementSpace> spaces, LaunchSite site) {
  cudaError_t error = cudaSuccess;
  WordMatrices waiting;
  const auto launch_waiting = [&] {
    error = LaunchOverlapped<CopyMatrices>({waiting.blocks, WordMatrices::kThreads}, site, waiting);
    waiting = {};
    site.dependent = true;
  };
  for (const ElementSpace& space : spaces) {
    if (error != cudaSuccess || space.volume == 0) continue;
    if (const std::optional<WordMatrix> matrix = WordMatrix::Of(space)) {
      waiting.Add(*matrix);
      waiting.are_float32 = space.output.type == DataType::kFloat32;
      if (waiting.count == WordMatrices::kMost) launch_waiting();
    } else {
      error = LaunchCopy(space, site);
      site.dependent = true;
    }
  }
  if (error == cudaSuccess && waiting.count > 0) launch_waiting();
  return error;
}

}  // namespace kernelwire::cuda
