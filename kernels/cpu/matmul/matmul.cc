#include "kernels/cpu/matmul/matmul.h"

#include <cstdint>

#include "kernels/cpu/matmul/tile_multiplier.h"
#include "kernels/cpu/matmul/tile_reader.h"

namespace kernelwire::cpu {
namespace {

template <typename Number>
void MultiplyTiles(const MatmulArgs& args, Workers& workers) {
  const TensorRef& c = args.output.c;
  const TileShape tile = TileShape::For(args.m(), args.b.values);
  const int64_t down = CeilDiv(args.m(), tile.rows);
  const int64_t across = CeilDiv(args.n(), tile.columns);
  const auto multiply = [&](int64_t begin, int64_t end) {
    TileReader<Number> a_tiles(args.a.values.type, args.accumulator_type);
    TileMultiplier<Number> multiplier(args.b.values.type, args.accumulator_type, tile.k, workers);
    for (int64_t i = begin; i < end; ++i) {
      const int64_t batch = i / across / down;
      const Range rows(i / across % down * tile.rows, tile.rows, args.m());
      const ScaledMatrix a = ScaledMatrix::Of(args.a, c, batch);
      const MatmulWriter writer(args.output, batch);
      const auto read = [&](Range inner) { return a_tiles.Read(a, rows, inner); };
      const auto write = [&](int64_t row, int64_t column, const Fragment<Number>& fragment) {
        writer.Write(rows.begin + row, column, fragment);
      };
      multiplier.Run(rows.count, read, ScaledMatrix::Of(args.b, c, batch),
                     Range(i % across * tile.columns, tile.columns, args.n()), write);
    }
  };
  workers.ParallelFor(BatchOf(c) * down * across, tile.TilesPerChunk(args.m(), args.b.values),
                      multiply);
}

}  // namespace

void Matmul(const MatmulArgs& args, Workers& workers) {
  const MatmulArgs folded = WithBatchFoldedIntoRows(args);
  if (args.accumulator_type == DataType::kInt64) return MultiplyTiles<int64_t>(folded, workers);
  if (args.accumulator_type == DataType::kFloat64) return MultiplyTiles<double>(folded, workers);
  MultiplyTiles<float>(folded, workers);
}

}  // namespace kernelwire::cpu
