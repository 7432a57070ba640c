#pragma once

#include <climits>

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
  CUTE_DEVICE Consumer(const Config::Arguments& arguments, Config::Shared& shared, int index)
      : arguments_(arguments),
        params_(arguments.params),
        shared_(shared),
        index_(index),
        ping_pong_(index) {}

  CUTE_DEVICE void Run() {
    float2 factors = {};
    for (;; ++tiles_) {
      const bool is_first = tiles_ == 0;
      BeginTile();
      const bool more = blocks_left_ > 0;
      if (more) {
        Step(/*has_previous=*/!is_first);
      } else if (!is_first) {
        StartPv(/*has_previous=*/true);
        AwaitProduct<0>(output_);
      }
      if (!is_first) EndPreviousTile(factors);
      if (!more) return;

      output_.Clear();
      while (blocks_left_ > 0) {
        const auto rescale = Step(/*has_previous=*/true);
        if (rescale.needed) [[unlikely]] {
          output_.Scale(rescale.factors[0], rescale.factors[1]);
        }
      }
      if (arguments_.partial_states.present()) [[unlikely]] {
        factors = SuspendRows(arguments_.partial_states, tile(), OutputRow(tiles_), softmax_);
      } else {
        factors = FinishRows(params_, tile(), UpperRow(tiles_), softmax_);
      }
    }
  }

 private:
  static constexpr DataType kType = Config::kType;
  static constexpr int kBlockKeys = Config::kBlockKeys;
  // One instruction's operands must fit the registers that a thread has at launch, and a widener
  // leaves only 128.
  static constexpr int kOutputParts = Config::kFp8Cache && Config::kValueDim > 128 ? 2 : 1;
  // Where the softmax bounds the kernel, it is left out for all but the first few keys of a block
  // whose others the warp cannot see: above the diagonal, or when a length just exceeds a block.
  static constexpr bool kSkipsHiddenKeys = Config::kHeadDim == 64;
  static constexpr int kFewKeys = 16;
  using Softmax = OnlineSoftmax</*kPrescaled=*/Config::kGeneral>;

  CUTE_DEVICE static int ConsumerWarp() {
    return Warp() - Config::kFirstConsumer * kWarpgroupWarps;
  }
  CUTE_DEVICE const Tile& TileAt(uint32_t number) const {
    return shared_.tiles[number % Config::kTileStages];
  }
  CUTE_DEVICE const Tile& tile() const { return TileAt(tiles_); }
  CUTE_DEVICE const WarpTile& WarpTileAt(uint32_t number) const {
    return shared_.warp_tiles[number % Config::kTileStages][ConsumerWarp()];
  }
  // The upper of this thread's two rows. The other is 8 below.
  CUTE_DEVICE QueryRow UpperRow(uint32_t number) const {
    return {.query = WarpTileAt(number).first_row + Lane() / 4, .head = WarpTileAt(number).head};
  }
  // Where it goes in params.o, in which each split has heads of its own.
  CUTE_DEVICE QueryRow OutputRow(uint32_t number) const {
    const auto [query, head] = UpperRow(number);
    return {.query = query, .head = TileAt(number).split * params_.q_heads + head};
  }

  // Both take the number of a tile or a block. Await returns its stage.
  template <int kStages>
  CUTE_DEVICE static int Await(Pipeline<kStages>& pipeline, uint32_t number) {
    pipeline.Wait(CursorAt(pipeline, number));
    return number % kStages;
  }
  template <int kStages>
  CUTE_DEVICE static void Release(Pipeline<kStages>& pipeline, uint32_t number) {
    auto at = CursorAt(pipeline, number);
    pipeline.Release(at);
  }

  // Waits for the next tile and its queries. If there is none, no blocks are left.
  CUTE_DEVICE void BeginTile() {
    Await(shared_.tile_pipeline, tiles_);
    blocks_left_ = Uniform(tile().blocks);
    if (blocks_left_ == 0) return;
    key_ = Uniform(tile().first_key);
    softmax_ = {};
    const float scale = Config::kGeneral ? tile().scale : FoldedScale(tile().scale);
    scale_ = __int_as_float(Uniform(__float_as_int(scale)));
    const int row = WarpTileAt(tiles_).first_row;
    plain_keys_ = PlainKeys(params_, tile().sequence, row, row + kWarpRows - 1, tile().scale);
    if (Config::kGeneral && params_.alibi_slopes.present()) {
      const AttentionTensor& slopes = params_.alibi_slopes;
      const int64_t index = slopes.Offset(tile().batch, 0, WarpTileAt(tiles_).head);
      slope_ = __shfl_sync(~0U, static_cast<const float*>(slopes.data)[index], 0);
      position_ = Uniform(tile().sequence.q_position + row);
    }
    if constexpr (kSkipsHiddenKeys) {
      const bool has_queries = row >= 0 && row < tile().sequence.q_len;
      const int end = VisibleKeys(params_, tile().sequence, row + kWarpRows - 1).end;
      const bool drops = Config::kGeneral && params_.dropout > 0;
      keys_end_ = Uniform(drops ? INT_MAX : (has_queries ? end : 0));
    }

    Await(shared_.q_pipelines[index_], tiles_);
    if constexpr (Config::kQInRegisters) {
      queries_.Load(Queries());
      cute::tma_store_fence();  // A barrier alone does not keep TMA behind ldmatrix.
      __syncwarp();
      ReleaseQueries();
    }
  }

  CUTE_DEVICE void EndPreviousTile(float2 factors) {
    const uint32_t at = tiles_ - 1;
    const Tile& tile = TileAt(at);
    if constexpr (Config::kStagesOutput) {
      StageRows<kType>(params_, arguments_.o_map, tile,
                       {OutputRow(at).head, WarpTileAt(at).first_row}, factors, output_,
                       shared_.output[ConsumerWarp()]);
    } else if constexpr (!Config::kFp8) {
      WriteRows<kType>(params_, tile, OutputRow(at), factors, output_);
    } else if (params_.o.type == DataType::kFloat16) {
      WriteRows<DataType::kFloat16>(params_, tile, OutputRow(at), factors, output_);
    } else {
      WriteRows<DataType::kBFloat16>(params_, tile, OutputRow(at), factors, output_);
    }
    __syncwarp();
    Release(shared_.tile_pipeline, at);
  }

  // Adds the previous block's p x v to the output, and computes the next block's probabilities.
  // Without a previous block it multiplies whatever is there, for Run to discard, which spares a
  // third copy of this code.
  CUTE_DEVICE Softmax::Rescale Step(bool has_previous) {
    if constexpr (Config::kPingPong) ping_pong_.Take();
    StartQk();
    StartPv(has_previous);
    if constexpr (Config::kPingPong) ping_pong_.Pass();

    AwaitProduct</*kLater=*/kOutputParts>(scores_);
    Release(shared_.k.pipeline, blocks_);
    if (--blocks_left_ == 0 && !Config::kQInRegisters) [[unlikely]] {
      ReleaseQueries();
    }
    float scale = scale_;
    if constexpr (Config::kGeneral) AlterScores(scale);
    const bool sees_few = kSkipsHiddenKeys && key_ + kFewKeys >= keys_end_;
    const auto rescale = __builtin_expect(sees_few, false)
                             ? FinishStep<kFewKeys>(scale, has_previous)
                             : FinishStep<kBlockKeys>(scale, has_previous);
    if constexpr (Config::kGeneral) Mask().Release();
    __syncwarp();
    key_ += kBlockKeys;
    ++blocks_;
    return rescale;
  }

  // Turns the block's scores into probabilities. The warp sees none but the first kKeys.
  template <int kKeys>
  CUTE_DEVICE Softmax::Rescale FinishStep(float scale, bool has_previous) {
    auto& scores = reinterpret_cast<Accumulator<kKeys>&>(scores_);
    if (key_ < plain_keys_.begin || key_ + kKeys > plain_keys_.end) [[unlikely]] {
      if (!Config::kGeneral && !Folds(tile().scale)) [[unlikely]] {
        scores.Scale(tile().scale, tile().scale);
      }
      const int row = UpperRow(tiles_).query;
      HideKeys(params_, tile().sequence, {row, row + 8}, plain_keys_, key_, scores);
    }
    const auto rescale = softmax_.Update(scores, scale);
    if constexpr (Config::kGeneral && kKeys == kBlockKeys) {
      softmax_.PinSums();
      if (params_.dropout > 0) [[unlikely]] {
        const auto [query, head] = UpperRow(tiles_);
        const uint64_t philox_key = __shfl_sync(~0U, shared_.dropout_key, 0);
        DropProbabilities(Dropout(params_, philox_key, Uniform(tile().batch), Uniform(head)), query,
                          key_, scores);
      }
    }
    AwaitProduct<0>(output_);
    if (has_previous) Release(shared_.v.pipeline, blocks_ - 1);
    reinterpret_cast<RegisterTile<Config::kValueType, kKeys>&>(probabilities_).Round(scores);
    // Volatile, or the zeros could be written while p x v still reads these registers.
#pragma unroll
    for (int i = kKeys / 4; i < kBlockKeys / 4; ++i) {
      asm volatile("mov.b32 %0, 0;" : "=r"(probabilities_.words[i]));
    }
    return rescale;
  }

  CUTE_DEVICE void StartQk() {
    auto& keys = shared_.k.tiles[Await(shared_.k.pipeline, blocks_)];
    if constexpr (Config::kQInRegisters) {
      StartScores<kType>(scores_, queries_, keys);
    } else {
      StartScores<kType>(scores_, Queries(), keys);
    }
  }

  CUTE_DEVICE void StartPv(bool has_previous) {
    if (has_previous) Await(shared_.v.pipeline, blocks_ - 1);
    auto& block = shared_.v.tiles[CursorAt(shared_.v.pipeline, blocks_ - 1).stage];
    constexpr int kColumns = Config::kValueDim / kOutputParts;
    auto* outputs = reinterpret_cast<Accumulator<kColumns>*>(&output_);
    auto* values = reinterpret_cast<SharedTile<kBlockKeys, 2 * kColumns>*>(&block);
#pragma unroll
    for (int i = 0; i < kOutputParts; ++i) StartOutput(outputs[i], probabilities_, values[i]);
  }

  // Multiplying by `scale` is put off, as the softmax and an additive mask can do it for free.
  CUTE_DEVICE void AlterScores(float& scale) {
    if (arguments_.caps_or_biases | !CanWait(scale)) CapAndBias(scale);
    if (params_.mask.present()) Mask().Apply(scale, scores_);
  }

  CUTE_DEVICE void CapAndBias(float& scale) {
    if (arguments_.softcap != 0) {
      if (params_.lse.present()) {
        CapScores(arguments_.softcap, scale, scores_);
        scale = 1;
      } else {
        QuickTanh(__fdividef(scale, arguments_.softcap), scores_);
        scale = arguments_.softcap;
      }
    }
    if (!CanWait(scale)) [[unlikely]] {
      scores_.Scale(scale, scale);
      scale = 1;
    }
    if (params_.alibi_slopes.present()) {
      AddAlibi(__fdividef(slope_, scale), position_ - key_, scores_);
    }
  }

  // Whether a scale is positive, and a bias can safely be divided by it.
  CUTE_DEVICE static bool CanWait(float scale) { return scale > 0x1p-16F && scale < 0x1p16F; }

  CUTE_DEVICE MaskReader<kBlockKeys> Mask() {
    return {params_.mask, arguments_.mask_box, shared_.mask[index_], shared_.mask_pipelines[index_],
            blocks_};
  }

  CUTE_DEVICE Config::QTile& Queries() {
    return shared_.q[index_][CursorAt(shared_.q_pipelines[index_], tiles_).stage];
  }
  CUTE_DEVICE void ReleaseQueries() { Release(shared_.q_pipelines[index_], tiles_); }

  const Config::Arguments& arguments_;
  const AttentionParams& params_;
  Config::Shared& shared_;
  const int index_;
  const PingPong<Config::kConsumers> ping_pong_;

  // How many it has had before the current one, which gives its place in every ring.
  uint32_t tiles_ = 0;
  uint32_t blocks_ = 0;

  int blocks_left_ = 0;
  int key_ = 0;
  KeyRange plain_keys_;
  int keys_end_ = 0;  // The warp sees no key from here on.
  float scale_ = 0;   // For the modifiers if there are any, and otherwise for the softmax.
  float slope_ = 0;   // ALiBi's, and the key position of the warp's first query.
  int position_ = 0;
  Softmax softmax_;

  RegisterTile<kType, Config::kHeadDim> queries_;
  Accumulator<kBlockKeys> scores_;
  RegisterTile<Config::kValueType, kBlockKeys> probabilities_{};
  Accumulator<Config::kValueDim> output_{};
};

}  // namespace kernelwire::cuda::hopper
