#include "kernels/cpu/matmul/matmul.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "kernels/cpu/matmul/gemm.h"
#include "kernels/cpu/matmul/tile_reader.h"

namespace kernelwire::cpu {
namespace {

// Less work than this is not worth handing to another thread.
constexpr int64_t kMinProductsPerChunk = 1 << 17;

struct TileShape {
  int64_t rows;
  int64_t columns;
  int64_t k;
};

// With few rows the time goes into reading b, so tiles are long where its memory is contiguous.
TileShape ChooseTile(const MatmulArgs& args) {
  constexpr int64_t kFewRows = 16;
  if (args.m() > kFewRows) return {.rows = 256, .columns = 256, .k = 512};
  if (args.b.values.stride(-1) == 1) return {.rows = kFewRows, .columns = 384, .k = 128};
  return {.rows = kFewRows, .columns = 32, .k = 2048};
}

template <typename Number>
class TileMultiplier {
 public:
  TileMultiplier(const MatmulArgs& args, int64_t tile_k, const Workers& workers)
      : args_(args),
        workers_(workers),
        tile_k_(tile_k),
        a_tiles_(args.a.values.type, args.accumulator_type),
        b_tiles_(args.b.values.type, args.accumulator_type) {}

  void Run(int64_t batch, Range rows, Range columns) {
    const ScaledMatrix a = ScaledMatrix::Of(args_.a, args_.output.c, batch);
    const ScaledMatrix b = ScaledMatrix::Of(args_.b, args_.output.c, batch);
    const int64_t stride = RoundUp(columns.count, kFragmentSize);
    accumulators_.assign(rows.count * stride, 0);
    for (int64_t done = 0; done < args_.k(); done += tile_k_) {
      if (workers_.stopped()) return;
      const Range inner(done, tile_k_, args_.k());
      Gemm(GemmArgs<Number>{.m = rows.count,
                            .n = columns.count,
                            .k = inner.count,
                            .a = a_tiles_.Read(a, rows, inner),
                            .b = b_tiles_.Read(b, inner, columns),
                            .c = accumulators_.data(),
                            .c_row_stride = stride,
                            .accumulate = true});
    }
    const MatmulWriter writer(args_.output, batch);
    for (int64_t row = 0; row < rows.count; ++row) {
      for (int64_t column = 0; column < columns.count; column += kFragmentSize) {
        Fragment<Number> fragment;
        std::memcpy(&fragment, &accumulators_[row * stride + column], sizeof(fragment));
        writer.Write(rows.begin + row, columns.begin + column, fragment);
      }
    }
  }

 private:
  const MatmulArgs& args_;
  const Workers& workers_;
  int64_t tile_k_;
  TileReader<Number> a_tiles_;
  TileReader<Number> b_tiles_;
  std::vector<Number> accumulators_;
};

template <typename Number>
void MultiplyTiles(const MatmulArgs& args, Workers& workers) {
  const TileShape tile = ChooseTile(args);
  const int64_t down = CeilDiv(args.m(), tile.rows);
  const int64_t across = CeilDiv(args.n(), tile.columns);
  const int64_t products =
      std::min(args.m(), tile.rows) * std::min(args.n(), tile.columns) * args.k();
  const int64_t tiles_per_chunk = kMinProductsPerChunk / std::max<int64_t>(products, 256);
  workers.ParallelFor(BatchOf(args.output.c) * down * across, tiles_per_chunk,
                      [&](int64_t begin, int64_t end) {
                        TileMultiplier<Number> multiplier(args, tile.k, workers);
                        for (int64_t i = begin; i < end; ++i) {
                          multiplier.Run(i / across / down,
                                         Range(i / across % down * tile.rows, tile.rows, args.m()),
                                         Range(i % across * tile.columns, tile.columns, args.n()));
                        }
                      });
}

}  // namespace

void Matmul(const MatmulArgs& args, Workers& workers) {
  const MatmulArgs folded = WithBatchFoldedIntoRows(args);
  if (args.accumulator_type == DataType::kInt64) return MultiplyTiles<int64_t>(folded, workers);
  if (args.accumulator_type == DataType::kFloat64) return MultiplyTiles<double>(folded, workers);
  MultiplyTiles<float>(folded, workers);
}

}  // namespace kernelwire::cpu
