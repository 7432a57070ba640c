#pragma once

#include <cstdint>

#include "kernels/cuda/attention/hopper/decode/few_rows/loader.cuh"
#include "kernels/cuda/attention/hopper/decode/few_rows/query_rows.cuh"
#include "kernels/cuda/attention/hopper/decode/few_rows/result.cuh"
#include "kernels/cuda/attention/hopper/decode/few_rows/schedule.cuh"
#include "kernels/cuda/hopper/launch.cuh"

namespace kernelwire::cuda::hopper::few_rows {

// One block of a segment.
struct Step {
  static constexpr int kNone = -1;

  CUTE_DEVICE bool exists() const { return slot != kNone; }

  int slot = kNone;  // Of the segment, in shared memory.
  int key = 0;
  int blocks_left = 0;  // After this one.
  bool begins = false;
};

// Takes a warp through its range. It has one buffer for keys and one for values, and refills each
// as soon as it has read it, so both are nearly always in flight.
template <typename Config>
class Worker {
 public:
  CUTE_DEVICE Worker(const Arguments& arguments, Config::Shared& shared, Schedule& schedule,
                     WarpId id)
      : arguments_(arguments),
        shared_(shared),
        schedule_(schedule),
        segments_(shared.segments + id.warp * kSegmentSlots),
        id_(id),
        rows_(arguments) {}

  CUTE_DEVICE void Run() {
    auto& [keys, values] = shared_.warps[id_.warp].blocks;
    Step step;
    Step next = After(step);
    BlockSource<Config> source(arguments_, segments_[0], next.key);
    Prefetch(next, source);
    // The first round has only a next block, and the last one has none.
#pragma unroll 1
    do {
      const Sources queries = next.begins ? Prepare(segments_[next.slot]) : Sources{};

      Scores scores, bias;
      if (step.exists()) {
        if (step.begins) {
          rows_.Begin(segments_[step.slot]);
          result_ = {};
        }
        bias = rows_.Bias(segments_[step.slot], step.key);
        AwaitOlderCopies();
        scores = Products<Config>::Score(keys, rows_.queries());
        __syncwarp();
      } else {
        arguments_.AwaitInputs();
        AdmitNextKernel();  // Any later, its first loads would hold up the merge.
      }
      if (next.begins) rows_.Load(queries);
      if (next.exists()) source.Copy(arguments_, arguments_.keys, id_.kv_head, keys);
      CommitCopies();

      if (step.exists()) {
        rows_.Apply(segments_[step.slot], step.key, bias, scores);
        result_.Softmax(scores);
        if (arguments_.drops) [[unlikely]] {
          rows_.Drop(segments_[step.slot], step.key, scores);
        }
        AwaitOlderCopies();
        Products<Config>::AddOutput(values, scores, result_.output());
        __syncwarp();
      }
      if (next.exists()) source.Copy(arguments_, arguments_.values, id_.kv_head, values);
      CommitCopies();

      if (step.exists() && step.blocks_left == 0) End(step.slot, !next.exists());
      step = next;
      next = After(step);
      if (next.exists()) source = {arguments_, segments_[next.slot], next.key};
    } while (Uniform(step.exists()));
  }

 private:
  using Scores = Products<Config>::Scores;
  using Sources = QueryRows<Config>::Sources;

  CUTE_DEVICE Step After(Step step) {
    if (step.blocks_left > 0) {
      return {step.slot, step.key + Config::kBlockKeys, step.blocks_left - 1};
    }
    if (!schedule_.has_next()) return {};
    const int slot = step.slot == kSegmentSlots - 1 ? 1 : step.slot + 1;
    const KeyBlocks key_blocks = schedule_.Next(slot == 0 && id_.warp == 0, segments_[slot]);
    return {slot, key_blocks.first_key, key_blocks.blocks - 1, true};
  }

  // Brings the first blocks into L2, while the previous kernel may still write to them.
  CUTE_DEVICE void Prefetch(Step step, BlockSource<Config> source) const {
#pragma unroll 1
    for (int blocks = min(step.blocks_left + 1, arguments_.prefetched_blocks); blocks > 0;
         --blocks) {
      source.Prefetch(arguments_, id_.kv_head);
      if (blocks > 1) source = {arguments_, segments_[0], step.key += Config::kBlockKeys};
    }
  }

  // Fills in a new segment's rows, while its first pages are looked up. Returns the lane's queries.
  CUTE_DEVICE Sources Prepare(Config::Slot& segment) const {
    const bool leads = Uniform(segment.leads);
    Sources queries;
#pragma unroll
    for (int n = 0; n < Config::kFragments; ++n) {
      const int index = n * kFragmentRows + Lane() / 4;
      const PackedRow row = rows_.RowOf(segment, index);
      queries[n] = Opaque(rows_.Locate(segment, row));
      segment.visible[index] = VisibleKeys(arguments_.params, segment.sequence, row.query);
      if (leads) segment.targets[index] = RowTarget::Of(arguments_.params, segment, row);
    }
    if (leads) schedule_.FindSplits(segment);
    __syncwarp();
    return queries;
  }

  // A segment that is all of its tile goes straight to o, unless it is the last. The others wait
  // for the merge, the last in the buffers that it no longer needs.
  CUTE_DEVICE void End(int slot, bool is_last) {
    const auto& segment = segments_[slot];
    result_.AddUpSums();
    if (is_last || Uniform(segment.continues)) {
      auto* const first_rows = shared_.first_rows(id_.warp, arguments_.tile_rows);
      result_.StorePartial(segment.rows, is_last ? shared_.warps[id_.warp].last_rows : first_rows);
      if (Lane() == 0) {
        shared_.parts[2 * id_.warp + is_last] = {static_cast<uint8_t>(slot), true, segment.leads};
      }
    } else {
      result_.StoreFinal(arguments_, segment);
    }
    __syncwarp();
  }

  const Arguments& arguments_;
  Config::Shared& shared_;
  Schedule& schedule_;
  Config::Slot* const segments_;
  const WarpId id_;
  QueryRows<Config> rows_;
  Result<Config> result_;
};

}  // namespace kernelwire::cuda::hopper::few_rows
