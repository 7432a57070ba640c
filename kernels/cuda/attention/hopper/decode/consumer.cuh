#pragma once

#include <cstdint>

#include "kernels/cuda/attention/hopper/decode/config.cuh"
#include "kernels/cuda/attention/hopper/decode/output.cuh"
#include "kernels/cuda/attention/hopper/decode/query_rows.cuh"
#include "kernels/cuda/attention/hopper/products.cuh"

namespace kernelwire::cuda::hopper {

// A consumer warp: computes q x k, the softmax and p x v for each block of a segment.
template <typename Config>
class DecodeConsumer {
 public:
  CUTE_DEVICE DecodeConsumer(const DecodeArguments& arguments, Config::Shared& shared)
      : arguments_(arguments), shared_(shared) {}

  CUTE_DEVICE void Attend(const Segment& segment) {
    const QueryRows<Config> rows(arguments_, segment, shared_);
    const int first_key = Uniform(segment.key_blocks.first_key);
    const int last_key = first_key + Uniform(segment.key_blocks.blocks - 1) * kBlockKeys;

    DecodeSoftmax softmax;
    Output output;
    output.Clear();
    if (Uniform(Warp() / kWarpgroupWarps * kWarpgroupRows < segment.rows)) {
      AttendToBlocks(rows, first_key, last_key, softmax, output);
    } else {
      for (int key = first_key; key <= last_key; key += kBlockKeys, at_.Advance()) Skip();
    }
    const DecodeOutput<Config::kHeadDim> to(arguments_, segment);
    to.Write(0, softmax, output);
    to.Write(1, softmax, output);
  }

 private:
  static constexpr int kBlockKeys = Config::kBlockKeys;
  using Cursor = Config::ReadRing::Cursor;
  using Scores = Accumulator<kBlockKeys>;
  using Probabilities = RegisterTile<Config::kType, kBlockKeys>;
  using Output = Accumulator<Config::kHeadDim>;

  // A block's softmax runs under the p x v of the block before. The first has none before it, and
  // drops a product with its keys instead: that keeps one copy of the loop's long code.
  CUTE_DEVICE void AttendToBlocks(const QueryRows<Config>& rows, int first_key, int last_key,
                                  DecodeSoftmax& softmax, Output& output) {
    Probabilities probabilities = {};
    Cursor before = at_;
    const auto start_output = [&](DecodeJob ring, bool accumulate) {
      output.Pin();
      StartProduct<Config::kType, Major::MN>(output, accumulate, probabilities,
                                             Await(ring, before));
    };
#pragma unroll 1
    for (int key = first_key; key <= last_key; key += kBlockKeys, before = at_, at_.Advance()) {
      Scores scores;
      StartScores<Config::kType>(scores, rows.queries(), Await(kKeys, at_));
      start_output(key == first_key ? kKeys : kValues, key > first_key + kBlockKeys);
      AwaitProduct<1>(scores);
      Release(kKeys, at_);
      rows.Apply(key, scores);
      const auto rescale = softmax.Update(scores, /*scale=*/1);
      if (arguments_.drops) [[unlikely]] {
        rows.Drop(key, scores);
      }
      AwaitProduct<0>(output);
      if (key > first_key) Release(kValues, before);
      if (rescale.needed) output.Scale(rescale.factors[0], rescale.factors[1]);
      probabilities.Round(scores);
    }
    start_output(kValues, last_key > first_key);
    AwaitProduct<0>(output);
    Release(kValues, before);
  }

  CUTE_DEVICE auto& Await(DecodeJob ring, Cursor at) const {
    auto& tile = shared_.read(ring).Wait(at);
    if (arguments_.gathers_rows) cute::tma_store_fence();
    return tile;
  }

  CUTE_DEVICE void Release(DecodeJob ring, Cursor at) const {
    shared_.read(ring).pipeline.Release(at);
  }

  // For a block in which this warp has nothing to do.
  CUTE_DEVICE void Skip() const {
    Await(kKeys, at_);
    __syncwarp();
    Release(kKeys, at_);
    Await(kValues, at_);
    __syncwarp();
    Release(kValues, at_);
  }

  const DecodeArguments& arguments_;
  Config::Shared& shared_;
  Cursor at_;  // In both rings.
};

}  // namespace kernelwire::cuda::hopper
