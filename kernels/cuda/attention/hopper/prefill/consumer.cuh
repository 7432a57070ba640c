#pragma once

#include "kernels/cuda/attention/hopper/epilogue.cuh"
#include "kernels/cuda/attention/hopper/online_softmax.cuh"
#include "kernels/cuda/attention/hopper/prefill/config.cuh"
#include "kernels/cuda/attention/hopper/products.cuh"
#include "kernels/cuda/attention/hopper/score_mods.cuh"
#include "kernels/cuda/attention/hopper/scores.cuh"

namespace kernelwire::cuda::hopper {

// A consumer warpgroup: the attention of 64 rows of each tile.
//
// In each turn it issues one block's q x k and the previous block's p x v, and computes the softmax
// of the first while the second runs. The pipeline continues from one tile into the next, so the
// tensor cores do not drain between tiles, and a tile's epilogue overlaps other MMAs.
template <typename Config>
class Consumer {
 public:
  CUTE_DEVICE Consumer(const AttentionParams& params, Config::Shared& shared, int index)
      : params_(params),
        shared_(shared),
        index_(index),
        ping_pong_(index),
        output_(shared.output[index]) {}

  CUTE_DEVICE void Run() {
    if (!BeginTile()) return;
    StartQk();
    Exponentiate</*kLaterProducts=*/0>();
    probabilities_.Round(scores_);

    for (;;) {
      output_.Clear();
      while (blocks_left_ > 0) output_.Update(Step());

      const Softmax finished = softmax_;
      const auto finished_at = tile_at_;
      tile_at_.Advance();
      const bool more = BeginTile();
      if (more) {
        Step();
      } else {
        StartPv();
        AwaitPv();
      }
      EndTile(finished_at, finished);
      if (!more) return;
    }
  }

 private:
  static constexpr DataType kType = Config::kType;
  static constexpr int kBlockKeys = Config::kBlockKeys;
  using Softmax = OnlineSoftmax</*kPrescaled=*/Config::kGeneral, /*kLift=*/Config::kFp8 ? 6 : 0>;

  CUTE_DEVICE const Tile& tile() const { return shared_.tiles[tile_at_.stage]; }
  CUTE_DEVICE int FirstRow(const Tile& tile) const {
    return tile.first_row + index_ * kWarpgroupRows;
  }

  // Waits for the next tile and its queries. False if there is none.
  CUTE_DEVICE bool BeginTile() {
    shared_.tile_pipeline.Wait(tile_at_);
    blocks_left_ = Uniform(tile().blocks);
    if (blocks_left_ == 0) return false;
    key_ = Uniform(tile().first_key);
    softmax_ = {};
    scale_log2_ = FoldedScale(tile().scale);
    const int row = FirstRow(tile());
    plain_keys_ = PlainKeys(params_, tile().sequence, row, row + kWarpgroupRows - 1, tile().scale);

    shared_.q_pipelines[index_].Wait(q_at_);
    if constexpr (Config::kQInRegisters) {
      queries_.Load(shared_.q[index_][q_at_.stage]);
      __syncwarp();
      ReleaseQueries();
    }
    return true;
  }

  CUTE_DEVICE void EndTile(Config::TilePipeline::Cursor at, const Softmax& softmax) {
    const Tile& tile = shared_.tiles[at.stage];
    output_.Finish();
    if constexpr (!Config::kFp8) {
      WriteRows<kType>(params_, tile, FirstRow(tile), softmax, output_.accumulators);
    } else if (params_.o.type == DataType::kFloat16) {
      WriteRows<DataType::kFloat16>(params_, tile, FirstRow(tile), softmax, output_.accumulators);
    } else {
      WriteRows<DataType::kBFloat16>(params_, tile, FirstRow(tile), softmax, output_.accumulators);
    }
    __syncwarp();
    shared_.tile_pipeline.Release(at);
  }

  // Adds the previous block's p x v to the output, and computes the next block's probabilities.
  CUTE_DEVICE Softmax::Rescale Step() {
    ping_pong_.Take();
    StartQk();
    StartPv();
    ping_pong_.Pass();
    const auto rescale = Exponentiate</*kLaterProducts=*/1>();
    AwaitPv();
    probabilities_.Round(scores_);
    return rescale;
  }

  CUTE_DEVICE void StartQk() {
    if constexpr (Config::kQInRegisters) {
      StartScores<kType>(scores_, queries_, shared_.k.Wait(k_at_));
    } else {
      StartScores<kType>(scores_, shared_.q[index_][q_at_.stage], shared_.k.Wait(k_at_));
    }
  }

  CUTE_DEVICE void StartPv() {
    StartOutput(output_.accumulators, probabilities_, shared_.v.Wait(v_at_));
  }

  CUTE_DEVICE void AwaitPv() {
    AwaitProduct<0>(output_.accumulators);
    shared_.v.pipeline.Release(v_at_);
  }

  // Waits for a block's scores, and turns them into probabilities in place.
  template <int kLaterProducts>
  CUTE_DEVICE Softmax::Rescale Exponentiate() {
    if constexpr (Config::kGeneral) Mods().template PrefetchMask<kBlockKeys>(key_ + kBlockKeys);
    AwaitProduct<kLaterProducts>(scores_);
    shared_.k.pipeline.Release(k_at_);
    if (--blocks_left_ == 0 && !Config::kQInRegisters) ReleaseQueries();

    if constexpr (Config::kGeneral) Mods().Apply(tile().scale, key_, scores_);
    if (key_ < plain_keys_.begin || key_ + kBlockKeys > plain_keys_.end) {
      if (!Config::kGeneral && !Folds(tile().scale)) scores_.Scale(tile().scale, tile().scale);
      const int row = FirstRow(tile());
      HideKeys(params_, tile().sequence, {row + RowOf(0), row + RowOf(1)}, plain_keys_, key_,
               scores_);
    }
    const auto rescale = softmax_.Update(scores_, scale_log2_);
    if constexpr (Config::kGeneral) {
      if (params_.dropout > 0)
        DropProbabilities(params_, tile(), {FirstRow(tile()), key_}, scores_);
    }
    key_ += kBlockKeys;
    return rescale;
  }

  CUTE_DEVICE ScoreMods Mods() {
    const Tile& at = tile();
    const int row = FirstRow(at);
    return {params_, at.sequence, at.batch, {row + RowOf(0), at.head}, {row + RowOf(1), at.head}};
  }

  CUTE_DEVICE void ReleaseQueries() { shared_.q_pipelines[index_].Release(q_at_); }

  const AttentionParams& params_;
  Config::Shared& shared_;
  const int index_;
  const PingPong<Config::kConsumers> ping_pong_;

  Config::TilePipeline::Cursor tile_at_;
  Config::QPipeline::Cursor q_at_;
  Config::KRing::Cursor k_at_;
  Config::VRing::Cursor v_at_;

  int blocks_left_ = 0;
  int key_ = 0;
  KeyRange plain_keys_;
  float scale_log2_ = 0;
  Softmax softmax_;

  RegisterTile<kType, Config::kHeadDim> queries_;
  Accumulator<kBlockKeys> scores_;
  RegisterTile<kType, kBlockKeys> probabilities_;
  Config::Output output_;
};

}  // namespace kernelwire::cuda::hopper
