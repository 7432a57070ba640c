#include <cstdint>
#include <utility>

#include "kernels/cuda/elementwise/pointwise.h"
#include "kernels/cuda/for_each.cuh"

namespace kernelwire::cuda {
namespace {

constexpr int kWidestWordBytes = 16;
constexpr int kTileSize = 64;
constexpr int kTileThreads = 256;

template <typename Word>
struct CopyWords {
  int64_t items() const { return space.volume; }

  __device__ void operator()(int64_t word) const {
    static_cast<Word*>(space.output.data)[space.Offset(space.output, word)] =
        static_cast<const Word*>(space.inputs[0].data)[space.Offset(space.inputs[0], word)];
  }

  ElementSpace space;
};

// The output is contiguous along dimension 0 and the input along dimension 1. Each tile of the two
// passes through shared memory, so that both sides are coalesced.
template <typename Word>
__global__ void __launch_bounds__(kTileThreads)
    TransposeKernel(const __grid_constant__ ElementSpace space, int64_t tiles) {
  // The padding puts a column's words in different banks.
  __shared__ Word tile[kTileSize][kTileSize + (sizeof(Word) < 4 ? 4 / sizeof(Word) : 1)];
  constexpr int kLinesPerPass = kTileThreads / kTileSize;
  const int along = threadIdx.x % kTileSize;
  const int first_line = threadIdx.x / kTileSize;
  const ElementSpace::Operand& input = space.inputs[0];
  const ElementSpace::Operand& output = space.output;
  const int64_t columns = space.dims[0];
  const int64_t rows = space.dims[1];
  const int64_t tiles_across = CeilDiv(columns, kTileSize);
  const int64_t tiles_down = CeilDiv(rows, kTileSize);

  for (int64_t index = blockIdx.x; index < tiles; index += gridDim.x) {
    const int64_t column = index % tiles_across * kTileSize;
    const int64_t row = index / tiles_across % tiles_down * kTileSize;
    const int64_t corner = (index / tiles_across / tiles_down * rows + row) * columns + column;
    const int width = static_cast<int>(min(columns - column, int64_t{kTileSize}));
    const int height = static_cast<int>(min(rows - row, int64_t{kTileSize}));
    const Word* from = static_cast<const Word*>(input.data) + space.Offset(input, corner);
    Word* to = static_cast<Word*>(output.data) + space.Offset(output, corner);

    Word words[kTileSize / kLinesPerPass];
#pragma unroll
    for (int pass = 0; pass < kTileSize / kLinesPerPass; ++pass) {
      const int line = first_line + pass * kLinesPerPass;
      words[pass] = line < width && along < height ? from[line * input.strides[0] + along] : Word{};
    }
#pragma unroll
    for (int pass = 0; pass < kTileSize / kLinesPerPass; ++pass) {
      tile[first_line + pass * kLinesPerPass][along] = words[pass];
    }
    __syncthreads();
#pragma unroll
    for (int pass = 0; pass < kTileSize / kLinesPerPass; ++pass) {
      const int line = first_line + pass * kLinesPerPass;
      if (line < height && along < width) to[line * output.strides[1] + along] = tile[along][line];
    }
    __syncthreads();
  }
}

// Whether neighbouring words of `bytes` can be paired into words twice as wide.
bool CanWiden(const ElementSpace& space, int bytes) {
  const auto pairs_up = [&](const ElementSpace::Operand& operand) {
    int64_t outer_strides = 0;
    for (int axis = 1; axis < space.rank; ++axis) outer_strides |= operand.strides[axis];
    return operand.strides[0] == 1 && outer_strides % 2 == 0 &&
           reinterpret_cast<uintptr_t>(operand.data) % (2 * bytes) == 0;
  };
  return bytes < kWidestWordBytes && space.dims[0] % 2 == 0 && pairs_up(space.output) &&
         pairs_up(space.inputs[0]);
}

void Widen(ElementSpace& space) {
  space.dims[0] /= 2;
  space.volume /= 2;
  for (int axis = 1; axis < space.rank; ++axis) {
    space.output.strides[axis] /= 2;
    space.inputs[0].strides[axis] /= 2;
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

template <typename Word>
cudaError_t CopyOrTranspose(ElementSpace space, cudaStream_t stream) {
  if (!ArrangeForTiles(space)) return ForEach(CopyWords<Word>{space}, stream);
  const int64_t planes = space.volume / (space.dims[0] * space.dims[1]);
  const int64_t tiles =
      planes * CeilDiv(space.dims[0], kTileSize) * CeilDiv(space.dims[1], kTileSize);
  TransposeKernel<Word><<<BlocksFor(tiles, 1), kTileThreads, 0, stream>>>(space, tiles);
  return cudaGetLastError();
}

}  // namespace

cudaError_t LaunchCopy(const ElementSpace& space, cudaStream_t stream) {
  if (space.volume == 0) return cudaSuccess;
  ElementSpace words = space;
  int bytes = BitsOf(space.output.type) / 8;
  for (; CanWiden(words, bytes); bytes *= 2) Widen(words);
  switch (bytes) {
    case 1:
      return CopyOrTranspose<uint8_t>(words, stream);
    case 2:
      return CopyOrTranspose<uint16_t>(words, stream);
    case 4:
      return CopyOrTranspose<uint32_t>(words, stream);
    case 8:
      return CopyOrTranspose<uint64_t>(words, stream);
    default:
      return ForEach(CopyWords<uint4>{words}, stream);
  }
}

}  // namespace kernelwire::cuda
