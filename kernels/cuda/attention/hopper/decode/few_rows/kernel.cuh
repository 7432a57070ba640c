#pragma once

// The decode kernel for up to 16 query rows of a KV head, which is the usual step of generation.
// Such a call is often so small that the chain of latencies bounds it. So no warp waits for another
// until the end: each schedules, loads and multiplies its own range of the keys.
// docs/attention-kernels.md explains it.

#include "kernels/cuda/attention/hopper/decode/checker.cuh"
#include "kernels/cuda/attention/hopper/decode/few_rows/merge.cuh"
#include "kernels/cuda/attention/hopper/decode/few_rows/schedule.cuh"
#include "kernels/cuda/attention/hopper/decode/few_rows/worker.cuh"
#include "kernels/cuda/hopper/launch.cuh"

namespace kernelwire::cuda::hopper::few_rows {

template <typename Config>
CUTE_DEVICE void Work(const Arguments& arguments, typename Config::Shared& shared, WarpId id) {
  if (!arguments.starts_early) arguments.AwaitInputs();
  if (Lane() < 2) shared.parts[2 * id.warp + Lane()] = {};
  Schedule schedule(arguments, id, shared.totals);
  if (schedule.has_next()) {
    Worker<Config>(arguments, shared, schedule, id).Run();
  } else {
    if (!schedule.thread_block_has_work()) return;
    arguments.AwaitInputs();
  }
  Merger<Config>(arguments, shared, id).Run();
}

template <typename Config>
__global__ void __launch_bounds__(kThreads, Config::kBlocksPerMultiprocessor)
    DecodeFewRows(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(1024) uint4 memory[];
  const int workers = arguments.splits.divisor * arguments.kv_heads.divisor;
  WarpId id{.warp = Uniform(Warp())};
  arguments.kv_heads(id.split, id.kv_head, blockIdx.x);
  if (blockIdx.x < workers) Work<Config>(arguments, *reinterpret_cast<Config::Shared*>(memory), id);
  // With an `else`, the compiler would put the checkers' long code in the workers' way.
  if (Uniform(Opaque(blockIdx.x)) < workers) return;
  AdmitNextKernel();
  RunChecker(arguments, (blockIdx.x - workers) * kWarps + id.warp, (gridDim.x - workers) * kWarps);
}

}  // namespace kernelwire::cuda::hopper::few_rows
