#pragma once

// Adds the bias, applies the gate, and sends each pair's results to its row of c. A thread holds
// one column of many pairs, so stmatrix transposes them on their way through shared memory.

#include <cstdint>
#include <cute/arch/copy_sm90.hpp>

#include "kernels/cuda/matmul/grouped/hopper/config.cuh"
#include "kernels/cuda/matmul/grouped/hopper/gate.cuh"
#include "kernels/cuda/matmul/hopper/numbers.cuh"

namespace kernelwire::cuda::hopper::grouped {

template <typename Config>
class TileWriter {
 public:
  // Starts to load the bias, which then has the whole main loop to arrive.
  CUTE_DEVICE TileWriter(const Arguments& arguments, const Work& work, Config::Shared& shared)
      : arguments_(arguments), work_(work), staging_(shared.staging[Consumer()]) {
    if (arguments.bias.data == nullptr) return;
    ForEachIndex<2 * Config::kSlabs>([&](int i) {
      const int column = WarpColumns<Config>::OfWeights(arguments, work, i / 2, i % 2);
      bias_codes_[i] = FetchCode(arguments.bias, work.expert * arguments.bias.stride +
                                                     column * arguments.bias_column_stride);
    });
  }

  CUTE_DEVICE void Write(Config::Accumulators& accumulators) {
    arguments_.gated ? WriteAs<true>(accumulators) : WriteAs<false>(accumulators);
    if (Config::kIsTall || !arguments_.counts_items) return;
    Sync();
    if (threadIdx.x == 0) {
      asm volatile("red.release.gpu.global.add.u32 [%0], 1;"
                   :
                   : "l"(&arguments_.sorted.items_done[work_.begin])
                   : "memory");
    }
  }

 private:
  static constexpr int kStagedRows = Config::kStagedRows;

  CUTE_DEVICE static int Consumer() { return Warp() / kWarpgroupWarps; }
  CUTE_DEVICE static void Sync() {
    cutlass::arch::NamedBarrier::sync(kWarpgroupThreads, Consumer());
  }

  template <bool kGated>
  CUTE_DEVICE void WriteAs(Config::Accumulators& accumulators) {
    constexpr int kRowUnits = Config::kSlabs * (kGated ? 4 : 8);
    constexpr int kPassRows = kWarpgroupThreads / kRowUnits;
    constexpr int kPasses = CeilDiv(kStagedRows, kPassRows);
    const int unit = ThreadInWarpgroup() % kRowUnits;
    const int column = work_.column + (Consumer() * kRowUnits + unit) * kUnitElements;
    const auto row_of = [&](int pass) {
      return pass * kPassRows + ThreadInWarpgroup() / kRowUnits;
    };
#pragma unroll
    for (int first = 0; first < Config::kRows; first += kStagedRows) {
      if (first >= work_.rows) break;
      int pairs[kPasses];
      ForEachIndex<kPasses>([&](int pass) {
        pairs[pass] =
            arguments_.sorted.pairs[work_.begin + min(first + row_of(pass), work_.rows - 1)];
      });
      Sync();  // The rows before have left.
      ForEachIndex<Config::kSlabs * kStagedRows / 16>([&](int i) {
        const int slab = i % Config::kSlabs;
        const int row = i / Config::kSlabs * 16;
        if (first + row < Config::kRows)
          Stage<kGated>(&accumulators[slab][(first + row) / 2], slab, row);
      });
      Sync();
      ForEachIndex<kPasses>([&](int pass) {
        if (first + row_of(pass) >= work_.rows || column >= arguments_.columns) return;
        const auto* row = reinterpret_cast<const uint16_t*>(staging_[row_of(pass)]);
        auto* to = static_cast<uint16_t*>(arguments_.c.data) + pairs[pass] * arguments_.c.stride;
        *reinterpret_cast<uint4*>(to + column) =
            InterleavedUnit(row, unit, kGated ? Config::kBits : 16);
      });
    }
  }

  // 16 rows of one slab, of which the thread has eight sums.
  template <bool kGated>
  CUTE_DEVICE void Stage(const float* sums, int slab, int first_row) {
    float values[8];
    ForEachIndex<8>([&](int i) {
      values[i] = sums[i] + Decode(arguments_.bias, bias_codes_[2 * slab + i / 2 % 2]);
    });
    const auto at = [&](int row, int octet) -> auto& {
      return reinterpret_cast<cute::uint128_t&>(
          staging_[first_row + row][octet * kWarpgroupWarps + Warp() % kWarpgroupWarps]);
    };
    if constexpr (kGated) {
      const auto word = [&](int i) {
        return EncodePair<Config::kType>(Apply(arguments_.gate, values[i], values[i + 2]),
                                         Apply(arguments_.gate, values[i + 1], values[i + 3]));
      };
      cute::SM90_U16x4_STSM_T::copy(word(0), word(4), at(Lane() % 16, slab));
    } else {
      const auto word = [&](int i) { return EncodePair<Config::kType>(values[i], values[i + 1]); };
      cute::SM90_U16x8_STSM_T::copy(word(0), word(4), word(2), word(6),
                                    at(Lane() % 16, 2 * slab + Lane() / 16));
    }
  }

  const Arguments& arguments_;
  const Work& work_;
  Config::Staging& staging_;
  uint32_t bias_codes_[2 * Config::kSlabs] = {};
};

}  // namespace kernelwire::cuda::hopper::grouped
