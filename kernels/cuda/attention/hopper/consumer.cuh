#pragma once

#include "kernels/cuda/attention/hopper/epilogue.cuh"
#include "kernels/cuda/attention/hopper/online_softmax.cuh"
#include "kernels/cuda/attention/hopper/prefill_config.cuh"
#include "kernels/cuda/attention/hopper/scores.cuh"

namespace kernelwire::cuda::hopper {

// A consumer warpgroup: the attention of 64 rows of each tile.
//
// In each turn it starts one block's scores and the previous block's weights x values, and takes
// the softmax of the first while the second runs. This goes on from one tile into the next, so the
// tensor cores do not drain between tiles, and a tile's output is written under other products.
template <typename Config>
class Consumer {
 public:
  CUTE_DEVICE Consumer(const Config::Arguments& arguments, Config::Shared& shared, int index)
      : params_(arguments.params),
        shared_(shared),
        index_(index),
        turns_(index),
        scale_log2_(arguments.scale_log2) {}

  CUTE_DEVICE void Run() {
    if (!BeginTile()) return;
    StartScores();
    Weigh</*kLaterProducts=*/0>();
    weights_.Round(scores_);

    for (;;) {
      output_.Clear();
      while (blocks_left_ > 0) {
        StartProducts();
        const auto rescale = Weigh</*kLaterProducts=*/1>();
        AwaitOutput();
        weights_.Round(scores_);
        rescale.Apply(output_);
      }

      const Softmax finished = softmax_;
      const int finished_stage = tile_at_.stage;
      tile_at_.Advance();
      if (!BeginTile()) {
        StartOutput();
        AwaitOutput();
        return EndTile(finished_stage, finished);
      }
      StartProducts();
      Weigh</*kLaterProducts=*/1>();
      AwaitOutput();
      weights_.Round(scores_);
      EndTile(finished_stage, finished);
    }
  }

 private:
  using Element = Config::Element;
  using Softmax = OnlineSoftmax<Config::kGeneral>;
  static constexpr int kBlockKeys = Config::kBlockKeys;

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
    const int row = FirstRow(tile());
    seen_by_all_ = {Uniform(VisibleKeys(params_, tile().sequence, row + kWarpgroupRows - 1).begin),
                    Uniform(VisibleKeys(params_, tile().sequence, row).end)};
    softmax_ = {};

    shared_.q_pipelines[index_].Wait(q_at_);
    if constexpr (Config::kQInRegisters) {
      queries_.Load(shared_.q[index_][q_at_.stage]);
      __syncwarp();
      ReleaseQueries();
    }
    return true;
  }

  CUTE_DEVICE void ReleaseQueries() {
    shared_.q_pipelines[index_].Release(q_at_.stage);
    q_at_.Advance();
  }

  CUTE_DEVICE void EndTile(int stage, const Softmax& softmax) {
    const Tile& finished = shared_.tiles[stage];
    WriteRows<Element>(params_, finished, FirstRow(finished), softmax, output_);
    __syncwarp();
    shared_.tile_pipeline.Release(stage);
  }

  CUTE_DEVICE void StartProducts() {
    turns_.Take();
    StartScores();
    StartOutput();
    turns_.Pass();
  }

  CUTE_DEVICE void StartScores() {
    shared_.k_pipeline.Wait(k_at_);
    if constexpr (Config::kQInRegisters) {
      MultiplyTransposed(scores_, queries_, shared_.k[k_at_.stage]);
    } else {
      MultiplyTransposed<Element>(scores_, shared_.q[index_][q_at_.stage], shared_.k[k_at_.stage]);
    }
  }

  CUTE_DEVICE void StartOutput() {
    shared_.v_pipeline.Wait(v_at_);
    MultiplyAdd(output_, weights_, shared_.v[v_at_.stage]);
  }

  CUTE_DEVICE void AwaitOutput() {
    AwaitProduct<0>(output_);
    shared_.v_pipeline.Release(v_at_.stage);
    v_at_.Advance();
  }

  // Waits for a block's scores, and turns them into weights in place.
  template <int kLaterProducts>
  CUTE_DEVICE Softmax::Rescale Weigh() {
    AwaitProduct<kLaterProducts>(scores_);
    shared_.k_pipeline.Release(k_at_.stage);
    k_at_.Advance();
    if (--blocks_left_ == 0 && !Config::kQInRegisters) ReleaseQueries();

    const auto origin = [&] { return BlockOrigin{FirstRow(tile()), key_}; };
    if constexpr (Config::kGeneral) AlterScores(params_, tile(), origin(), scores_);
    if (key_ < seen_by_all_.begin || key_ + kBlockKeys > seen_by_all_.end) {
      HideKeys(params_, tile(), origin(), scores_);
    }
    const auto rescale = softmax_.Update(scores_, scale_log2_);
    if constexpr (Config::kGeneral) {
      if (params_.dropout > 0) DropWeights(params_, tile(), origin(), scores_);
    }
    key_ += kBlockKeys;
    return rescale;
  }

  const AttentionParams& params_;
  Config::Shared& shared_;
  const int index_;
  const Turns<Config::kConsumers> turns_;
  const float& scale_log2_;

  Config::TilePipeline::Cursor tile_at_;
  Config::QPipeline::Cursor q_at_;
  Config::KvPipeline::Cursor k_at_;
  Config::KvPipeline::Cursor v_at_;

  int blocks_left_ = 0;
  int key_ = 0;
  KeyRange seen_by_all_;  // Blocks within it need no masking.
  Softmax softmax_;

  RegisterTile<Element, Config::kHeadDim> queries_;
  Accumulator<kBlockKeys> scores_;
  RegisterTile<Element, kBlockKeys> weights_;
  Accumulator<Config::kHeadDim> output_;
};

}  // namespace kernelwire::cuda::hopper
