// The math back end. A tile is some queries that share a KV head, ordered by row and then by head,
// so that a decode step reads its cache once per group of heads. The tile goes through the keys a
// block at a time, with two GEMMs and an online softmax between them.

#include <algorithm>
#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "kernels/common/attention/dropout.h"
#include "kernels/common/attention/rules.h"
#include "kernels/common/scalar_math.h"
#include "kernels/cpu/attention/attention.h"
#include "kernels/cpu/matmul/gemm.h"
#include "kernels/cpu/rows.h"

namespace kernelwire::cpu {
namespace {

constexpr int64_t kMaxTileQueries = 192;
constexpr int64_t kMaxBlockKeys = 256;
constexpr int64_t kMaxBlockElements = 1 << 18;
// Less work than this is not worth handing to another thread.
constexpr double kScoresPerThread = 1 << 10;

template <typename Real>
void Load(const AttentionTensor& tensor, int64_t offset, int32_t columns, Real* to) {
  LoadRow(tensor.data, tensor.type, offset, tensor.last_stride, columns, to);
}

// Scales `row` in place and stores it. A factor of 0 stores zeros, whatever the row holds.
template <typename Real>
void Store(const AttentionTensor& tensor, int64_t offset, std::span<Real> row, Real factor) {
  for (Real& element : row) element = factor == 0 ? 0 : element * factor;
  StoreRow(tensor.data, tensor.type, offset, tensor.last_stride, static_cast<int>(row.size()),
           row.data());
}

// Reduces in a fixed order that vectorizes.
template <typename Real, typename Combine>
Real Reduce(std::span<const Real> values, Real identity, Combine combine) {
  constexpr size_t kLanes = 8;
  std::array<Real, kLanes> lanes;
  lanes.fill(identity);
  for (; values.size() >= kLanes; values = values.subspan(kLanes)) {
    for (size_t i = 0; i < kLanes; ++i) lanes[i] = combine(lanes[i], values[i]);
  }
  for (const Real value : values) identity = combine(identity, value);
  for (const Real lane : lanes) identity = combine(identity, lane);
  return identity;
}

struct Tile {
  int32_t batch = 0;
  int32_t kv_head = 0;
  int64_t first_query = 0;
};

// Deals out the tiles to threads. Late rows go first, since under a causal mask they take longest.
class TileQueue {
 public:
  TileQueue(const AttentionParams& params, int64_t tile_queries)
      : params_(params), tile_queries_(tile_queries), last_{.batch = params.batch} {}

  std::optional<Tile> Take() {
    const absl::MutexLock lock(mutex_);
    if (last_.kv_head == 0) {
      while (last_.first_query == 0) {
        if (last_.batch == 0) return std::nullopt;
        const int64_t rows = params_.sequence(--last_.batch).q_rows;
        last_.first_query = RoundUp(rows * (params_.q_heads / params_.kv_heads), tile_queries_);
      }
      last_.first_query -= tile_queries_;
      last_.kv_head = params_.kv_heads;
    }
    --last_.kv_head;
    return last_;
  }

 private:
  const AttentionParams& params_;
  const int64_t tile_queries_;
  absl::Mutex mutex_;
  Tile last_ ABSL_GUARDED_BY(mutex_);
};

// Runs one tile after another, in the same memory.
template <typename Real>
class TileRunner {
 public:
  TileRunner(const AttentionParams& params, const AttentionTiling& tiling, Real* scratch,
             const Workers& workers)
      : params_(params),
        tiling_(tiling),
        workers_(workers),
        group_(params.q_heads / params.kv_heads),
        q_(scratch, tiling.queries * tiling.head_dim),
        output_(std::to_address(q_.end()), tiling.queries * tiling.v_head_dim),
        scores_(std::to_address(output_.end()), tiling.queries * tiling.keys),
        block_(std::to_address(scores_.end()), scratch + tiling.scratch_elements()) {}

  void Run(Tile tile) {
    Begin(tile);
    ForEachBlock([&](KeyRange block) {
      for (int64_t i = 0; i < live_queries_; ++i) Accumulate(i, block);
      Gemm(GemmArgs<Real>{.m = live_queries_,
                          .n = params_.v_head_dim,
                          .k = block.end - block.begin,
                          .a = {.data = scores_.data(), .row_stride = block.end - block.begin},
                          .b = LoadBlock(params_.v, params_.v_head_dim, block),
                          .c = output_.data(),
                          .c_row_stride = params_.v_head_dim,
                          .accumulate = true});
    });
    if (workers_.stopped()) return;
    for (int64_t i = 0; i < std::ssize(queries_); ++i) Finish(i);
    if (!params_.softmax.present()) return;
    ForEachBlock([&](KeyRange block) {
      for (int64_t i = 0; i < live_queries_; ++i) WriteProbabilities(i, block);
    });
  }

 private:
  static constexpr Real kHidden = ScoreRules<Real>::kHidden;

  struct Query {
    int32_t row = 0;
    int32_t head = 0;
    Real max = kHidden;
    Real sum = 0;
    Real factor = 0;
  };

  ScoreRules<Real> RulesOf(const Query& query) const {
    return {params_, sequence_, batch_, query.head};
  }
  int64_t RowOffset(const AttentionTensor& tensor, const Query& query) const {
    return tensor.Offset(batch_, sequence_.q_begin + query.row, query.head);
  }
  std::span<Real> OutputOf(int64_t i) {
    return output_.subspan(i * params_.v_head_dim, params_.v_head_dim);
  }

  void Begin(Tile tile) {
    batch_ = tile.batch;
    kv_head_ = tile.kv_head;
    sequence_ = params_.sequence(batch_);
    queries_.resize(std::min(tiling_.queries, sequence_.q_rows * group_ - tile.first_query));
    for (int64_t index = tile.first_query; Query& query : queries_) {
      query = {.row = static_cast<int32_t>(index / group_),
               .head = static_cast<int32_t>(kv_head_ * group_ + index % group_)};
      ++index;
    }
    live_queries_ =
        std::clamp<int64_t>(sequence_.q_len * group_ - tile.first_query, 0, std::ssize(queries_));
    std::ranges::fill(output_.first(queries_.size() * params_.v_head_dim), 0);
    for (int64_t i = 0; i < live_queries_; ++i) {
      Load(params_.q, RowOffset(params_.q, queries_[i]), params_.head_dim,
           q_.data() + i * params_.head_dim);
    }
  }

  // Calls body(block) with q x k in scores_, for each block that a query may see.
  template <typename Body>
  void ForEachBlock(Body body) {
    if (live_queries_ == 0) return;
    const KeyRange keys =
        VisibleKeys(params_, sequence_, queries_[0].row, queries_[live_queries_ - 1].row);
    for (int32_t key = keys.begin; key < keys.end && !workers_.stopped(); key += tiling_.keys) {
      const KeyRange block{.begin = key, .end = std::min(key + tiling_.keys, keys.end)};
      const GemmInput<Real> k = LoadBlock(params_.k, params_.head_dim, block);
      Gemm(GemmArgs<Real>{.m = live_queries_,
                          .n = block.end - key,
                          .k = params_.head_dim,
                          .a = {.data = q_.data(), .row_stride = params_.head_dim},
                          .b = {.data = k.data, .row_stride = 1, .column_stride = k.row_stride},
                          .c = scores_.data(),
                          .c_row_stride = block.end - key});
      body(block);
    }
  }

  // The result lasts until the next call.
  GemmInput<Real> LoadBlock(const AttentionTensor& cache, int32_t columns, KeyRange block) {
    const int64_t stride = columns;
    for (int32_t key = block.begin; key < block.end; ++key) {
      Load(cache, KeyOffset(params_, cache, sequence_, batch_, kv_head_, key), columns,
           block_.data() + (key - block.begin) * stride);
    }
    return {.data = block_.data(), .row_stride = stride};
  }

  // The part of a block that one query sees.
  struct VisibleScores {
    std::span<Real> scores;
    int32_t first_key = 0;
  };

  // Applies the score modifiers to query i's visible scores, and gives its others a probability of
  // 0.
  VisibleScores Adjust(int64_t i, KeyRange block) {
    const Query& query = queries_[i];
    const KeyRange keys = VisibleKeys(params_, sequence_, query.row);
    const int32_t begin = std::clamp(keys.begin, block.begin, block.end);
    const int32_t end = std::clamp(keys.end, block.begin, block.end);
    const auto row = scores_.subspan(i * (block.end - block.begin));
    const auto visible = row.subspan(begin - block.begin, end - begin);
    std::ranges::fill(row.first(begin - block.begin), 0);
    std::ranges::fill(row.subspan(end - block.begin, block.end - end), 0);

    const ScoreRules<Real> rules = RulesOf(query);
    for (const Real scale = rules.scale(); Real& score : visible) score *= scale;
    if (AltersScores(params_)) {
      for (int32_t key = begin; Real& score : visible) score = rules.Apply(score, query.row, key++);
    }
    return {.scores = visible, .first_key = begin};
  }

  static void Exponentiate(std::span<Real> scores, Real max) {
    const Real reference = max == kHidden ? 0 : max;
    for (Real& score : scores) score = Exp(score - reference);
  }

  void Drop(const Query& query, VisibleScores probabilities) const {
    if (params_.dropout == 0) return;
    const Dropout dropout(params_, batch_, query.head);
    uint32_t kept = 0;
    for (int32_t key = probabilities.first_key; Real& probability : probabilities.scores) {
      const bool draws = key == probabilities.first_key || key % Dropout::kGroupKeys == 0;
      kept = draws ? dropout.KeptOfGroup(query.row, key) : kept >> 1;
      if ((kept & 1) == 0) probability = 0;
      ++key;
    }
  }

  // Turns query i's scores into probabilities, and rescales its output to the new running maximum.
  void Accumulate(int64_t i, KeyRange block) {
    Query& query = queries_[i];
    const VisibleScores visible = Adjust(i, block);
    const Real max =
        Reduce<Real>(visible.scores, query.max, [](Real a, Real b) { return b > a ? b : a; });
    if (max != query.max) {
      const Real factor = Exp(query.max - max);
      for (Real& element : OutputOf(i)) element *= factor;
      query.sum *= factor;
      query.max = max;
    }
    Exponentiate(visible.scores, max);
    query.sum += Reduce<Real>(visible.scores, 0, std::plus());
    Drop(query, visible);
  }

  void Finish(int64_t i) {
    Query& query = queries_[i];
    const ScoreRules<Real> rules = RulesOf(query);
    const auto [factor, lse] = rules.Finish(query.max, query.sum);
    query.factor = factor;
    Store(params_.o, RowOffset(params_.o, query), OutputOf(i), factor * rules.v_scale());
    if (params_.lse.present()) {
      static_cast<float*>(params_.lse.data)[RowOffset(params_.lse, query)] =
          static_cast<float>(lse);
    }
  }

  void WriteProbabilities(int64_t i, KeyRange block) {
    const Query& query = queries_[i];
    const VisibleScores visible = Adjust(i, block);
    Exponentiate(visible.scores, query.max);
    Drop(query, visible);
    const AttentionTensor& softmax = params_.softmax;
    const int64_t offset = softmax.Offset(batch_, query.row, query.head);
    Store(softmax, offset + visible.first_key * softmax.last_stride, visible.scores, query.factor);
  }

  const AttentionParams& params_;
  const AttentionTiling& tiling_;
  const Workers& workers_;
  const int64_t group_;
  const std::span<Real> q_, output_, scores_, block_;

  int32_t batch_ = 0;
  int32_t kv_head_ = 0;
  Sequence sequence_;
  std::vector<Query> queries_;
  int64_t live_queries_ = 0;  // The others are padding.
};

}  // namespace

AttentionTiling AttentionTiling::For(int64_t queries, int64_t keys, int64_t head_dim,
                                     int64_t v_head_dim) {
  const int64_t rows = kMaxBlockElements / std::max({head_dim, v_head_dim, int64_t{1}});
  return {.queries = std::clamp<int64_t>(std::min(queries, rows), 1, kMaxTileQueries),
          .keys = static_cast<int32_t>(std::clamp<int64_t>(std::min(keys, rows), 1, kMaxBlockKeys)),
          .head_dim = head_dim,
          .v_head_dim = v_head_dim};
}

template <typename Real>
void MathAttention(const AttentionParams& params, const AttentionTiling& tiling,
                   const TensorRef& scratch, Workers& workers) {
  const double scores = static_cast<double>(params.ragged_q ? 1 : params.batch) * params.q_rows *
                        params.q_heads * params.max_kv_len;
  const double threads =
      std::min(1 + scores / kScoresPerThread, static_cast<double>(scratch.dim(0)));
  TileQueue tiles(params, tiling.queries);
  workers.ParallelFor(static_cast<int64_t>(threads), 1, [&](int64_t thread, int64_t /*end*/) {
    Real* own = static_cast<Real*>(scratch.data) + thread * scratch.stride(0);
    TileRunner<Real> runner(params, tiling, own, workers);
    for (std::optional<Tile> tile; !workers.stopped() && (tile = tiles.Take());) runner.Run(*tile);
  });
}

template void MathAttention<float>(const AttentionParams&, const AttentionTiling&, const TensorRef&,
                                   Workers&);
template void MathAttention<double>(const AttentionParams&, const AttentionTiling&,
                                    const TensorRef&, Workers&);

}  // namespace kernelwire::cpu
