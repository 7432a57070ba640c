#include <algorithm>
#include <cstdint>

#include "kernels/cpu/elementwise/pointwise.h"

namespace kernelwire::cpu {
namespace {

constexpr int64_t kTaskElements = 1 << 16;
// A strided input is read in tiles this wide and high, so that its cache lines are used whole.
constexpr int64_t kTileSize = 32;

template <typename Word>
void CopyWords(const ElementSpace& space, Workers& workers) {
  const ElementSpace::Operand& input = space.inputs[0];
  const ElementSpace::Operand& output = space.output;
  const int64_t columns = space.dims[0];
  const int64_t rows = space.volume / columns;
  const bool is_strided = input.strides[0] > 1 && rows > 1;
  const int64_t width = std::min(columns, is_strided ? kTileSize : kTaskElements);
  const int64_t tiles_across = CeilDiv(columns, width);
  const int64_t height = is_strided ? kTileSize : 1;

  const auto copy_tile = [&](int64_t tile) {
    const int64_t column = tile % tiles_across * width;
    const int64_t count = std::min(width, columns - column);
    const int64_t first_row = tile / tiles_across * height;
    for (int64_t row = first_row; row < std::min(rows, first_row + height); ++row) {
      const Word* from =
          static_cast<const Word*>(input.data) + space.Offset(input, row * columns + column);
      Word* to = static_cast<Word*>(output.data) + space.Offset(output, row * columns + column);
      const int64_t from_stride = input.strides[0];
      const int64_t to_stride = output.strides[0];
      for (int64_t i = 0; i < count; ++i) to[i * to_stride] = from[i * from_stride];
    }
  };
  workers.ParallelFor(tiles_across * CeilDiv(rows, height), kTaskElements / (width * height),
                      [&](int64_t begin, int64_t end) {
                        for (int64_t tile = begin; tile < end; ++tile) copy_tile(tile);
                      });
}

}  // namespace

void Copy(const ElementSpace& space, Workers& workers) {
  if (space.volume == 0) return;
  switch (BitsOf(space.output.type)) {
    case 8:
      return CopyWords<uint8_t>(space, workers);
    case 16:
      return CopyWords<uint16_t>(space, workers);
    case 32:
      return CopyWords<uint32_t>(space, workers);
    default:
      return CopyWords<uint64_t>(space, workers);
  }
}

}  // namespace kernelwire::cpu
