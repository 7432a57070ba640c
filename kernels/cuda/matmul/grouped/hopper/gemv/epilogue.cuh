#pragma once

// A thread finishes one column of one strip. Those of a tile's first strip then combine the strips:
// by the gate, or in a weighted sum in the order of the slots.

#include <cstdint>

#include "kernels/cuda/matmul/grouped/hopper/gate.cuh"
#include "kernels/cuda/matmul/grouped/hopper/gemv/config.cuh"
#include "kernels/cuda/matmul/hopper/numbers.cuh"

namespace kernelwire::cuda::hopper::grouped::gemv {

class Epilogue {
 public:
  // Starts to load the bias.
  CUTE_DEVICE Epilogue(const Arguments& arguments, Shared& shared)
      : arguments_(arguments), shared_(shared) {
    if (arguments.bias.data == nullptr) return;
    const Strip strip = OwnStrip();
    const int expert = shared.choices[strip.slot].expert;
    bias_ = FetchCode(arguments.bias, expert * arguments.bias.stride +
                                          (strip.column + Column()) * arguments.bias_column_stride);
  }

  // After the wait for earlier kernels.
  CUTE_DEVICE void FetchResidual() {
    const Rows& residual = arguments_.residual;
    if (residual.data == nullptr) return;
    residual_ = FetchCode(residual, OwnStrip().column + Column());
  }

  // `factor` multiplies the sums.
  CUTE_DEVICE void Write(float factor) const {
    const Schedule schedule(arguments_);
    const bool has_strip = Index() < schedule.strips;
    const uint32_t first = Index() * arguments_.steps;
    const uint32_t first_warp = first / schedule.warp_steps;
    const uint32_t last_warp = (first + arguments_.steps - 1) / schedule.warp_steps;
    const bool leads_tile = has_strip && Index() % arguments_.tile_strips == 0;
    __syncthreads();
    if (has_strip) {
      float sum = 0;
#pragma unroll 1
      for (uint32_t warp = first_warp; warp <= last_warp; ++warp) {
        sum += shared_.partial_sums[Index() + warp][Column()];
      }
      shared_.terms[Index()][Column()] = sum * factor + Decode(arguments_.bias, bias_);
    }
    __syncthreads();
    if (!leads_tile) return;

    const Strip strip = OwnStrip();
    const auto term = [&](int part) { return shared_.terms[Index() + part][Column()]; };
    float result = 0;
    if (arguments_.gated) {
      result = Apply(arguments_.gate, term(0), term(1));
    } else {
#pragma unroll 4
      for (int slot = 0; slot < arguments_.slots; ++slot) {
        result = fmaf(term(slot), shared_.choices[slot].weight, result);
      }
      result += Decode(arguments_.residual, residual_);
    }
    StoreNumber(arguments_.c, strip.slot * arguments_.c.stride + strip.column + Column(), result);
  }

 private:
  CUTE_DEVICE static uint32_t Index() { return threadIdx.x / kStripColumns; }
  CUTE_DEVICE static uint32_t Column() { return threadIdx.x % kStripColumns; }
  CUTE_DEVICE Strip OwnStrip() const { return shared_.strips[Index()]; }

  const Arguments& arguments_;
  Shared& shared_;
  uint32_t bias_ = 0;
  uint32_t residual_ = 0;
};

}  // namespace kernelwire::cuda::hopper::grouped::gemv
