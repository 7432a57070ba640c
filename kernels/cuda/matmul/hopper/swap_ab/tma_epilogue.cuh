#pragma once

// The epilogue of a consumer that has all of K for its columns, in a tall tile. It finishes them in
// its registers, and transposes them into a buffer of its own for TMA. So it waits for no other
// consumer, and the results drain while it works on its next tile.

#include <cstdint>
#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm90.hpp>

#include "kernels/cuda/matmul/hopper/swap_ab/config.cuh"
#include "kernels/cuda/matmul/hopper/swap_ab/ring.cuh"

namespace kernelwire::cuda::hopper::swap_ab {

template <typename Config>
class TmaEpilogue {
 public:
  CUTE_DEVICE TmaEpilogue(const Arguments& arguments, Shared& shared, Corner tile)
      : arguments_(arguments),
        consumer_(Uniform(OpaqueThread() / kWarpgroupThreads)),
        row_bytes_(StoreBytes(arguments.gated)),
        buffer_(&shared.memory[arguments.epilogue_offset + consumer_ * Config::kRows * row_bytes_]),
        residual_full_(&shared.residual_full[consumer_]),
        first_row_(tile.row),
        first_byte_(2 * tile.column + consumer_ * row_bytes_),
        rows_(min(Config::kRows, static_cast<int>(arguments.linear.rows) - tile.row)) {}

  // Before the main loop.
  CUTE_DEVICE void Prefetch() const {
    if (!IsLeader()) return;
    cute::prefetch_tma_descriptor(&arguments_.c_map);
    if (!HasResidual()) return;
#pragma unroll 1
    for (int top = 0; top < rows_; top += kStoreRows) {
      cute::SM90_TMA_LOAD_4D::PREFETCH::copy(&arguments_.residual_map, first_byte_,
                                             first_row_ + top, 0, 0);
    }
  }

  // Called by the whole warpgroup.
  CUTE_DEVICE void Run(Accumulator<Config::kRows>& accumulators) const {
    if (IsLeader()) {
      cute::tma_store_wait<0>();
      if (HasResidual()) LoadResidual();
    }
    __syncwarp();
    SyncWarpgroup();
#pragma unroll 1
    for (int top = 0; top < rows_; top += kStoreRows) {
      Finish(top, accumulators);
      cute::tma_store_fence();
      SyncWarpgroup();
      if (IsLeader()) {
        cute::SM90_TMA_STORE_4D::copy(&arguments_.c_map, buffer_ + top * row_bytes_, first_byte_,
                                      first_row_ + top, 0, 0);
        cute::tma_store_arrive();
      }
      __syncwarp();
      // Registers have no run-time index, and unrolled, the activations would be too much code.
#pragma unroll
      for (int i = kStoreRows / 2; i < accumulators.kSize; ++i)
        accumulators[i - kStoreRows / 2] = accumulators[i];
    }
  }

 private:
  static constexpr DataType kType = Config::kType;
  // What a thread has of one column in the rows that go out together.
  using Column = float[kStoreRows / 4];

  CUTE_DEVICE static bool IsLeader() { return OpaqueThread() % kWarpgroupThreads == 0; }
  CUTE_DEVICE bool HasResidual() const { return arguments_.linear.residual.data != nullptr; }
  CUTE_DEVICE void SyncWarpgroup() const {
    cutlass::arch::NamedBarrier::sync(kWarpgroupThreads, 1 + consumer_);
  }

  // The results will replace it.
  CUTE_DEVICE void LoadResidual() const {
    Barrier::init(residual_full_, 1);
    cute::tma_store_fence();
    Barrier::arrive_and_expect_tx(residual_full_,
                                  CeilDiv(rows_, kStoreRows) * kStoreRows * row_bytes_);
#pragma unroll 1
    for (int top = 0; top < rows_; top += kStoreRows) {
      cute::SM90_TMA_LOAD_4D::copy(&arguments_.residual_map, residual_full_,
                                   static_cast<uint64_t>(CacheHint::EVICT_NORMAL),
                                   buffer_ + top * row_bytes_, first_byte_, first_row_ + top, 0, 0);
    }
    Barrier::wait(residual_full_, 0);
    Barrier::invalidate(residual_full_);
  }

  // Takes the first accumulators.
  CUTE_DEVICE void Finish(int top, Accumulator<Config::kRows>& accumulators) const {
    Column first, second;
#pragma unroll
    for (int i = 0; i < kStoreRows / 4; ++i) {
      first[i] = accumulators[i / 2 * 4 + i % 2];
      second[i] = accumulators[i / 2 * 4 + i % 2 + 2];
    }
    const uint32_t warp = OpaqueThread() / kWarpSize % kWarpgroupWarps;
    arguments_.activation.ApplyTo(first);
    if (arguments_.gated) {
#pragma unroll
      for (int i = 0; i < kStoreRows / 4; ++i) first[i] *= second[i];
    }
    Transpose(top, arguments_.gated ? warp : 2 * warp, first);
    if (arguments_.gated) return;
    arguments_.activation.ApplyTo(second);
    Transpose(top, 2 * warp + 1, second);
  }

  // Adds the residual to the warp's eight columns, which become this unit of the buffer's rows.
  CUTE_DEVICE void Transpose(int top, uint32_t unit, Column& column) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t row = top + half * kWarpSize + OpaqueThread() % kWarpSize;
      auto& own = *reinterpret_cast<cute::uint128_t*>(
          buffer_ + Swizzled(row * row_bytes_ + unit * 16, row_bytes_));
      float* const x = &column[half * 8];
      uint32_t words[4];
      if (HasResidual()) {
        cute::SM75_U16x8_LDSM_T::copy(own, words[0], words[1], words[2], words[3]);
        for (int i = 0; i < 4; ++i) {
          float low, high;
          DecodePair<kType>(words[i], low, high);
          x[2 * i] += low;
          x[2 * i + 1] += high;
        }
      }
      for (int i = 0; i < 4; ++i) words[i] = EncodePair<kType>(x[2 * i], x[2 * i + 1]);
      cute::SM90_U16x8_STSM_T::copy(words[0], words[1], words[2], words[3], own);
    }
  }

  const Arguments& arguments_;
  const int consumer_;
  const int row_bytes_;
  uint8_t* const buffer_;
  uint64_t* const residual_full_;
  const int first_row_;
  const int first_byte_;
  const int rows_;
};

}  // namespace kernelwire::cuda::hopper::swap_ab
