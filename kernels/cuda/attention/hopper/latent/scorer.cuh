#pragma once

#include <cstdint>
#include <cute/arch/copy_sm90.hpp>

#include "kernels/cuda/attention/hopper/latent/output.cuh"
#include "kernels/cuda/attention/hopper/latent/shared.cuh"
#include "kernels/cuda/attention/hopper/latent/work_list.cuh"
#include "kernels/cuda/attention/hopper/online_softmax.cuh"
#include "kernels/cuda/attention/hopper/score_mods.cuh"
#include "kernels/cuda/attention/hopper/scores.cuh"
#include "kernels/cuda/hopper/wgmma.cuh"

namespace kernelwire::cuda::hopper::latent {

// The warpgroup that computes q x k and the softmax, and leaves the probabilities in shared memory.
template <DataType kType, bool kFp8Cache, bool kGeneral>
class Scorer {
 public:
  CUTE_DEVICE Scorer(const Arguments& arguments, Shared& shared)
      : arguments_(arguments), params_(arguments.params), shared_(shared) {}

  CUTE_DEVICE void Attend(const Segment& segment) {
    const WorkItem& item = segment.item;
    const float scale = ScoreRules<>(params_, item.sequence, item.batch, /*head=*/0).scale();
    // The general variant has no registers to spare, and so treats every block as an edge.
    const KeyRange plain_keys = kGeneral ? KeyRange{.begin = kUnboundedWindow}
                                         : PlainKeys(params_, item.sequence, Query(item, 0),
                                                     Query(item, kLatentTileRows - 1), scale);
    int key = Uniform(segment.first_key());
    Queries queries;
    TakeQueries(QueryStages(arguments_, item), queries);

    // A block is published only after the next q x k was issued, so that its p x v runs under the
    // next softmax. With an FP8 cache, the loader needs the stage back sooner.
    constexpr bool kLags = !kFp8Cache;
    Softmax softmax;
#pragma unroll 1
    for (int block = 0; block < segment.blocks; ++block, key += kLatentBlockKeys) {
      shared_.ring.Wait(at_);
      cute::tma_store_fence();  // Lets the tensor cores see what cp.async wrote.
      const Stage& keys = shared_.stages[at_.stage];
      Scores scores;
      StartProduct<kType, Major::K>(scores, /*accumulate=*/false, queries, keys);
      StartProduct<kType, Major::K>(scores, /*accumulate=*/true, query_tail(),
                                    keys.Columns<kTailColumns>(kRegisterColumns));
      if (kLags && block > 0) Publish(at_.stage == 0 ? kStages - 1 : at_.stage - 1);
      if constexpr (kGeneral)
        Mods(item).template PrefetchMask<kLatentBlockKeys>(key + kLatentBlockKeys);
      AwaitProduct<0>(scores);
      if constexpr (kGeneral) Mods(item).Apply(scale, key, scores);
      if (key < plain_keys.begin || key + kLatentBlockKeys > plain_keys.end) {
        if (!kGeneral && !Folds(scale)) scores.Scale(scale, scale);
        HideKeys(params_, item.sequence, {Query(item, RowOf(0)), Query(item, RowOf(1))}, plain_keys,
                 key, scores);
      }
      const auto rescale = softmax.Update(scores, kGeneral ? 1 : FoldedScale(scale));
      if (FirstColumn() == 0) {
        shared_.rescale[at_.stage][RowOf(0)] = rescale.factors[0];
        shared_.rescale[at_.stage][RowOf(1)] = rescale.factors[1];
      }
      StoreProbabilities(scores, shared_.probabilities[at_.stage]);
      if (!kLags || block + 1 == segment.blocks) Publish(at_.stage);
      at_.Advance();
    }
    Finish(segment, softmax);
  }

 private:
  static constexpr int kRegisterColumns = kGeneral ? 320 : 384;
  static constexpr int kTailColumns = kLatentHeadDim - kRegisterColumns;
  using Softmax = OnlineSoftmax</*kPrescaled=*/kGeneral>;
  using Scores = Accumulator<kLatentBlockKeys>;
  using Queries = RegisterTile<kType, kRegisterColumns>;

  CUTE_DEVICE auto& query_tail() const {
    using Tail = SharedTile<kLatentTileRows, 2 * kTailColumns>;
    static_assert(sizeof(Tail) <= sizeof(shared_.query_tail));
    return reinterpret_cast<Tail&>(shared_.query_tail);
  }

  CUTE_DEVICE int Query(const WorkItem& item, int row) const {
    return PackedRow(arguments_, item, row).query;
  }

  CUTE_DEVICE ScoreMods Mods(const WorkItem& item) const {
    const PackedRow upper(arguments_, item, RowOf(0));
    const PackedRow lower(arguments_, item, RowOf(1));
    return {
        params_, item.sequence, item.batch, {upper.query, upper.head}, {lower.query, lower.head}};
  }

  CUTE_DEVICE void Publish(int stage) {
    __syncwarp();
    if (Lane() == 0) Barrier::arrive(&shared_.scored[stage]);
  }

  // The row that this lane addresses in ldmatrix and stmatrix.
  CUTE_DEVICE static int MatrixRow() { return ThreadInWarpgroup() / 32 * 16 + Lane() % 16; }

  // With one stage, the last warp has only padding, for which any rows will do.
  CUTE_DEVICE void TakeQueries(int stages, Queries& queries) {
    const int first_stage = at_.stage;
    shared_.ring.Wait(at_);
    if (stages > 1) {
      at_.Advance();
      shared_.ring.Wait(at_);
    }
    Stage& from = shared_.stages[MatrixRow() < Stage::kRows ? first_stage : at_.stage];
    const int row = MatrixRow() % Stage::kRows;
    constexpr int kRegisterUnits = Queries::kRowBytes / 16;
    SyncWarpgroup();  // The last segment's products have ended.
#pragma unroll
    for (int unit = 0; unit < kTailColumns / 8; unit += 2) {
      query_tail().At(MatrixRow(), unit + Lane() / 16) =
          from.At(row, kRegisterUnits + unit + Lane() / 16);
    }
    uint32_t* words = queries.words;
#pragma unroll
    for (int i = 0; i < Queries::kWords; i += 4) {
      const auto& unit = reinterpret_cast<cute::uint128_t&>(from.At(row, i / 2 + Lane() / 16));
      cute::SM75_U32x4_LDSM_N::copy(unit, words[i], words[i + 1], words[i + 2], words[i + 3]);
    }
    cute::tma_store_fence();
    SyncWarpgroup();
    Publish(first_stage);
    if (stages > 1) Publish(at_.stage);
    at_.Advance();
  }

  CUTE_DEVICE static void SyncWarpgroup() {
    cutlass::arch::NamedBarrier::sync(kWarpgroupThreads, 0);
  }

  CUTE_DEVICE static void StoreProbabilities(Scores& scores, Probabilities& to) {
    RegisterTile<kType, kLatentBlockKeys> rounded;
    rounded.Round(scores);
    const uint32_t* words = rounded.words;
#pragma unroll
    for (int i = 0; i < rounded.kWords; i += 4) {
      auto& unit = reinterpret_cast<cute::uint128_t&>(to.At(MatrixRow(), i / 2 + Lane() / 16));
      cute::SM90_U32x4_STSM_N::copy(words[i], words[i + 1], words[i + 2], words[i + 3], unit);
    }
    cute::tma_store_fence();
  }

  // Tells the accumulators where the rows go: to o, or to scratch if the item is split. A quad's
  // first lane speaks for its upper row, and the second for the lower.
  CUTE_DEVICE void Finish(const Segment& segment, const Softmax& softmax) {
    const SoftmaxState upper{Softmax::ToNatural(softmax.Reference(0)), softmax.Sum(0)};
    const SoftmaxState lower{Softmax::ToNatural(softmax.Reference(1)), softmax.Sum(1)};
    uint64_t* full = shared_.finished.Acquire(finished_at_);
    if (const int half = Lane() % 4; half < 2) {
      const int row = RowOf(half);
      const SoftmaxState state = half == 0 ? upper : lower;
      const RowTarget target = segment.is_whole()
                                   ? FinishRow(arguments_, segment.item, row, state, true)
                                   : SuspendRow(arguments_, segment, row, state);
      shared_.destinations[row] = target.data;
      shared_.factors[row] = target.factor;
    }
    __syncwarp();
    if (Lane() == 0) Barrier::arrive(full);
    finished_at_.Advance();
  }

  const Arguments& arguments_;
  const AttentionParams& params_;
  Shared& shared_;
  Cursor at_;
  Pipeline<1>::Cursor finished_at_;
};

}  // namespace kernelwire::cuda::hopper::latent
