#include "kernels/cpu/matmul/grouped.h"

#include <algorithm>
#include <cstddef>
#include <span>
#include <vector>

#include "kernels/cpu/matmul/tile_multiplier.h"
#include "kernels/cpu/rows.h"

namespace kernelwire::cpu {
namespace {

using Pairs = std::span<const GroupedPair>;

// Cuts sorted pairs into tiles of one group and at most `most` rows.
std::vector<Pairs> RowTiles(Pairs rest, size_t most) {
  std::vector<Pairs> tiles;
  while (!rest.empty()) {
    const Pairs next = rest.first(std::min(most, rest.size()));
    const auto end = std::ranges::upper_bound(next, next[0].group, {}, &GroupedPair::group);
    rest = rest.subspan(tiles.emplace_back(next.begin(), end).size());
  }
  return tiles;
}

template <typename Real>
GemmInput<Real> GatherRows(const GroupedMatmulArgs& args, Pairs rows, Range inner,
                           std::vector<Real>& buffer) {
  buffer.resize(std::max<size_t>(buffer.size(), rows.size() * inner.count));
  for (size_t i = 0; i < rows.size(); ++i) {
    const StridedSpan row = args.Input(rows[i].pair).Slice(inner.begin, inner.count);
    LoadRow(row.data, row.type, row.offset, row.stride, static_cast<int>(row.length),
            &buffer[i * inner.count]);
  }
  return {.data = buffer.data(), .row_stride = inner.count};
}

template <typename Real>
void MultiplyTiles(const GroupedMatmulArgs& args, Pairs sorted, Workers& workers) {
  const TensorRef& b = args.b.values;
  const int64_t mean_rows = CeilDiv(args.pairs(), args.count());
  const TileShape tile = TileShape::For(mean_rows, b);
  const std::vector<Pairs> row_tiles = RowTiles(sorted, tile.rows);
  const int64_t across = CeilDiv(args.n(), tile.columns);
  const auto multiply = [&](int64_t begin, int64_t end) {
    std::vector<Real> gathered;
    TileMultiplier<Real> multiplier(b.type, args.accumulator_type, tile.k, workers);
    for (int64_t i = begin; i < end; ++i) {
      const Pairs rows = row_tiles[i / across];
      const auto read = [&](Range inner) { return GatherRows(args, rows, inner, gathered); };
      const auto write = [&](int64_t row, int64_t column, const Fragment<Real>& fragment) {
        args.Write(rows[row].pair, rows[row].group, column, fragment);
      };
      multiplier.Run(std::ssize(rows), read, args.Weights(rows[0].group),
                     Range(i % across * tile.columns, tile.columns, args.n()), write);
    }
  };
  workers.ParallelFor(std::ssize(row_tiles) * across, tile.TilesPerChunk(mean_rows, b), multiply);
}

}  // namespace

void GroupedMatmul(const GroupedMatmulArgs& args, GroupedPair* scratch, Workers& workers) {
  const std::span<GroupedPair> sorted(scratch, args.pairs());
  for (int64_t pair = 0; pair < args.pairs(); ++pair) {
    sorted[pair] = {.group = args.GroupOf(pair), .pair = pair};
  }
  std::ranges::sort(sorted);
  if (args.accumulator_type == DataType::kFloat64) {
    return MultiplyTiles<double>(args, sorted, workers);
  }
  MultiplyTiles<float>(args, sorted, workers);
}

}  // namespace kernelwire::cpu
