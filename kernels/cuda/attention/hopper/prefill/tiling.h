#pragma once

namespace kernelwire::cuda::hopper {

// The shape of one instantiation of the prefill kernel.
struct Tiling {
  int head_dim;
  int v_head_dim = head_dim;
  int consumers;  // Warpgroups, of 64 query rows each.
  int block_keys;
  int q_stages;
  int kv_stages;
  int fp8_stages = 0;  // For the blocks of an FP8 cache, which wait to be widened.
  int blocks_per_sm = 1;
  bool q_in_registers = false;
  bool general = false;  // Takes softcap, ALiBi, masks and dropout.

  constexpr int rows() const { return consumers * 64; }
};

}  // namespace kernelwire::cuda::hopper
