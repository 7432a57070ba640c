#include <cstdint>
#include <utility>

#include "kernels/common/word.h"
#include "kernels/cuda/elementwise/pointwise.h"
#include "kernels/cuda/for_each.cuh"

namespace kernelwire::cuda {
namespace {

constexpr int kTileSize = 64;
constexpr int kTileThreads = 256;

struct CopyWords {
  int64_t items() const { return space.volume / word.elements; }

  __device__ void operator()(int64_t item) const {
    const int64_t element = item * word.elements;
    word.Copy(space.inputs[0].data, space.Offset(space.inputs[0], element), space.output.data,
              space.Offset(space.output, element));
  }

  ElementSpace space;
  Word word;
};

// The output is contiguous along dimension 0 and the input along dimension 1. Each tile of the two
// passes through shared memory, so that both sides are coalesced.
template <typename Code>
__global__ void __launch_bounds__(kTileThreads)
    TransposeKernel(const __grid_constant__ ElementSpace space, int64_t tiles) {
  // The padding puts a column's codes in different banks.
  __shared__ Code tile[kTileSize][kTileSize + (sizeof(Code) < 4 ? 4 / sizeof(Code) : 1)];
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
    const Code* from = static_cast<const Code*>(input.data) + space.Offset(input, corner);
    Code* to = static_cast<Code*>(output.data) + space.Offset(output, corner);

    Code codes[kTileSize / kLinesPerPass];
#pragma unroll
    for (int pass = 0; pass < kTileSize / kLinesPerPass; ++pass) {
      const int line = first_line + pass * kLinesPerPass;
      codes[pass] = line < width && along < height ? from[line * input.strides[0] + along] : Code{};
    }
#pragma unroll
    for (int pass = 0; pass < kTileSize / kLinesPerPass; ++pass) {
      tile[first_line + pass * kLinesPerPass][along] = codes[pass];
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
cudaError_t Transpose(const ElementSpace& space, cudaStream_t stream) {
  const int64_t planes = space.volume / (space.dims[0] * space.dims[1]);
  const int64_t tiles =
      planes * CeilDiv(space.dims[0], kTileSize) * CeilDiv(space.dims[1], kTileSize);
  TransposeKernel<Code><<<BlocksFor(tiles, 1), kTileThreads, 0, stream>>>(space, tiles);
  return cudaGetLastError();
}

}  // namespace

cudaError_t LaunchCopy(ElementSpace space, cudaStream_t stream) {
  if (space.volume == 0) return cudaSuccess;
  if (!ArrangeForTiles(space)) {
    return ForEach(CopyWords{space, Word::WidestIn(space, kMaxWordBytes)}, stream);
  }
  switch (BitsOf(space.output.type)) {
    case 8:
      return Transpose<uint8_t>(space, stream);
    case 16:
      return Transpose<uint16_t>(space, stream);
    case 32:
      return Transpose<uint32_t>(space, stream);
    default:
      return Transpose<uint64_t>(space, stream);
  }
}

}  // namespace kernelwire::cuda
