#pragma once

#include <cstdint>

#include "kernels/cuda/attention/hopper/decode/config.cuh"
#include "kernels/cuda/attention/hopper/decode/output.cuh"
#include "kernels/cuda/attention/hopper/decode/products.cuh"
#include "kernels/cuda/attention/hopper/decode/query_rows.cuh"
#include "kernels/cuda/attention/hopper/products.cuh"

namespace kernelwire::cuda::hopper {

// A consumer warp: computes q x k, the softmax and p x v for its slices of each block of a segment.
template <typename Config>
class DecodeConsumer {
 public:
  CUTE_DEVICE DecodeConsumer(const DecodeArguments& arguments, Config::Shared& shared)
      : arguments_(arguments), shared_(shared) {}

  CUTE_DEVICE void Attend(const Segment& segment) {
    const Teams<Config> teams(Uniform(segment.rows));
    const QueryRows<Config> rows(arguments_, segment, teams, &shared_.unread);
    DecodeOutput<Config>(arguments_, segment, shared_).MarkUnwritten();
    const int first_key = Uniform(segment.key_blocks.first_key);
    const int last_key = first_key + Uniform(segment.key_blocks.blocks - 1) * kBlockKeys;

    DecodeSoftmax softmax;
    Output output;
    output.Clear();
    if constexpr (Config::kWarpgroups) {
      if (Uniform(Warp() / kWarpgroupWarps * kWarpgroupRows < segment.rows)) {
        AttendAsWarpgroup(rows, first_key, last_key, softmax, output);
      } else {
        for (int key = first_key; key <= last_key; key += kBlockKeys, at_.Advance()) Skip();
      }
    } else {
      const int end_key = Uniform(teams.FirstRow() < segment.rows ? segment.end_key : 0);
      const int first_slice = Uniform(teams.mine() * kSliceKeys);
#pragma unroll 1
      for (int key = first_key; key <= last_key; key += kBlockKeys, at_.Advance()) {
        const Slices slices{first_slice, min(end_key - key, kBlockKeys),
                            teams.count() * kSliceKeys};
        slices.first < slices.end ? AttendAsWarp(rows, key, slices, softmax, output) : Skip();
      }
    }
    DecodeOutput<Config>(arguments_, segment, shared_).Write(softmax, output);
  }

 private:
  static constexpr int kBlockKeys = Config::kBlockKeys;
  static constexpr int kSliceKeys = Config::kSliceKeys;
  using Cursor = Config::ReadRing::Cursor;
  using Scores = Accumulator<kSliceKeys>;
  using Probabilities = RegisterTile<Config::kType, kSliceKeys>;
  using Output = Accumulator<Config::kHeadDim>;

  // A warp's rows of a block in shared memory. No query sees those from `end` on.
  struct Slices {
    int first;
    int end;
    int stride;
  };

  // Row i of a slice holds the key `key_offset` + i.
  CUTE_DEVICE void AttendAsWarp(const QueryRows<Config>& rows, int key_offset, Slices slices,
                                DecodeSoftmax& softmax, Output& output) const {
    bool is_last = false;
#pragma unroll 1
    for (int slice = slices.first; !is_last; slice += slices.stride) {
      is_last = slice + slices.stride >= slices.end;
      Scores scores;
      WarpProducts<Config>::Scores(rows.queries(), Await(kKeys, at_), slice, scores);
      rows.Apply(key_offset + slice, scores);
      const auto rescale = softmax.Update(scores, /*scale=*/1);
      if (is_last) Release(kKeys, at_);
      if (rescale.needed) output.Scale(rescale.factors[0], rescale.factors[1]);
      Probabilities probabilities;
      probabilities.Round(scores);

      auto& values = Await(kValues, at_);
      // A probability of 0 would not cancel a NaN.
      if (slice + kSliceKeys > slices.end) [[unlikely]]
        values.ClearRows(slices.end, slice + kSliceKeys);
      WarpProducts<Config>::AddOutput(probabilities, values, slice, output);
    }
    Release(kValues, at_);
  }

  // A block's softmax runs under the p x v of the block before. The first has none before it, and
  // drops a product with its keys instead: that keeps one copy of the loop's long code.
  CUTE_DEVICE void AttendAsWarpgroup(const QueryRows<Config>& rows, int first_key, int last_key,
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
    if (Config::kWarpgroups && arguments_.gathers_rows) cute::tma_store_fence();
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
