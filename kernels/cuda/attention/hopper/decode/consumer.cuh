#pragma once

#include <cstdint>

#include "kernels/cuda/attention/hopper/decode/config.cuh"
#include "kernels/cuda/attention/hopper/decode/output.cuh"
#include "kernels/cuda/attention/hopper/decode/split_kv.cuh"
#include "kernels/cuda/attention/hopper/online_softmax.cuh"
#include "kernels/cuda/attention/hopper/products.cuh"
#include "kernels/cuda/attention/hopper/score_mods.cuh"
#include "kernels/cuda/attention/hopper/scores.cuh"

namespace kernelwire::cuda::hopper {

// The consumer warpgroup: computes q x k, the softmax and p x v for each block of a segment.
template <typename Config>
class DecodeConsumer {
 public:
  CUTE_DEVICE DecodeConsumer(const Config::Arguments& arguments, Config::Shared& shared)
      : arguments_(arguments),
        params_(arguments.params),
        keys_(shared.wide(kKeys)),
        values_(shared.wide(kValues)) {}

  CUTE_DEVICE void Attend(const Segment& segment) {
    const PackedRow upper(arguments_.group, RowOf(0));
    const PackedRow lower(arguments_.group, RowOf(1));
    RegisterTile<kType, kHeadDim> queries;
    LoadQueries(segment, upper, 0, queries);
    LoadQueries(segment, lower, 1, queries);
    const Sequence& sequence = segment.sequence;
    const float scale =
        ScoreRules<>(params_, sequence, segment.key_blocks.batch, upper.head).scale();
    const KeyRange plain_keys = PlainKeys(params_, sequence, 0, params_.q_rows - 1, scale);
    const DecodeOutput<kType, kHeadDim, Softmax> destination(
        params_, arguments_.group, segment, arguments_.scratch, arguments_.counters);

    const ScoreMods mods(params_, sequence, segment.key_blocks.batch, {upper.query, upper.head},
                         {lower.query, lower.head});
    if constexpr (Config::kGeneral) mods.PrefetchMask<kBlockKeys>(segment.key_blocks.first_key);

    Softmax softmax;
    Accumulator<kHeadDim> output;
    output.Clear();
    Accumulator<kBlockKeys> scores;
    RegisterTile<kType, kBlockKeys> probabilities;
    const auto weigh = [&](int block) {
      keys_.pipeline.Release(key_at_);
      const int key = segment.key_blocks.first_key + block * kBlockKeys;
      if constexpr (Config::kGeneral) {
        mods.PrefetchMask<kBlockKeys>(key + kBlockKeys);
        mods.Apply(scale, key, scores);
      }
      if (key < plain_keys.begin || key + kBlockKeys > plain_keys.end) {
        if (!Config::kGeneral && !Folds(scale)) scores.Scale(scale, scale);
        HideKeys(params_, sequence, {upper.query, lower.query}, plain_keys, key, scores);
      }
      return softmax.Update(scores, FoldedScale(scale));
    };
    const auto await_output = [&] {
      AwaitProduct<0>(output);
      values_.pipeline.Release(value_at_);
    };

    const auto start_scores = [&] { StartScores<kType>(scores, queries, Await(keys_, key_at_)); };
    const auto start_output = [&] {
      StartOutput(output, probabilities, Await(values_, value_at_));
    };
    const auto prepare_output = [&](Softmax::Rescale rescale) {
      if (rescale.needed) output.Scale(rescale.factors[0], rescale.factors[1]);
      probabilities.Round(scores);
    };

    if constexpr (Config::kFp8Cache && !Config::kGeneral) {
      // FP8 blocks arrive twice as fast, so q x k overlaps the p x v of the block before. The
      // general variant lacks the registers for that.
      start_scores();
      AwaitProduct<0>(scores);
      prepare_output(weigh(0));
      for (int block = 1; block < segment.key_blocks.blocks; ++block) {
        start_scores();
        start_output();
        AwaitProduct<1>(scores);
        const auto rescale = weigh(block);
        await_output();
        prepare_output(rescale);
      }
      start_output();
      await_output();
    } else {
      for (int block = 0; block < segment.key_blocks.blocks; ++block) {
        start_scores();
        AwaitProduct<0>(scores);
        prepare_output(weigh(block));
        start_output();
        await_output();
      }
    }
    destination.Write(softmax, output);
  }

 private:
  using Softmax = Config::Softmax;
  static constexpr DataType kType = Config::kType;
  static constexpr int kHeadDim = Config::kHeadDim;
  static constexpr int kBlockKeys = Config::kBlockKeys;

  CUTE_DEVICE auto& Await(Config::WideRing& ring, Config::WideRing::Cursor at) const {
    auto& tile = ring.Wait(at);
    if (Config::kGeneral && arguments_.gathers_rows) cute::tma_store_fence();
    return tile;
  }

  CUTE_DEVICE void LoadQueries(const Segment& segment, PackedRow row, int half,
                               RegisterTile<kType, kHeadDim>& queries) const {
    const auto* from = static_cast<const uint16_t*>(params_.q.data) + FirstColumn() +
                       params_.q.Offset(segment.key_blocks.batch, row.query, row.head);
    const int columns = row.query < segment.sequence.q_len ? params_.head_dim : 0;
#pragma unroll
    for (int column = 0; column < kHeadDim; column += 8) {
      queries.words[column / 4 + half] =
          column < columns ? *reinterpret_cast<const uint32_t*>(from + column) : 0;
    }
  }

  const Config::Arguments& arguments_;
  const AttentionParams& params_;
  Config::WideRing& keys_;
  Config::WideRing& values_;
  Config::WideRing::Cursor key_at_;
  Config::WideRing::Cursor value_at_;
};

}  // namespace kernelwire::cuda::hopper
