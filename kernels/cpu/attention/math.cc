// The math back end. A tile is some queries that share a KV head, ordered by row and then by head,
// so that a decode step reads its cache once per group of heads. It meets the keys a block at a
// time, with two BLAS products and an online softmax between them.

#include <algorithm>
#include <array>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "kernels/attention_rules.h"
#include "kernels/cpu/attention/attention.h"
#include "kernels/cpu/matmul/gemm.h"
#include "kernels/cpu/rows.h"
#include "kernels/scalar_math.h"

namespace kernelwire::cpu {
namespace {

constexpr int64_t kTileQueries = 192;
constexpr int32_t kBlockKeys = 256;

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
  int64_t first_query = 0;
};

// Runs one tile after another, in the same memory.
template <typename Real>
class TileRunner {
 public:
  explicit TileRunner(const AttentionParams& params)
      : params_(params), group_(params.q_heads / params.kv_heads) {}

  void Run(Tile tile, int32_t kv_head) {
    Begin(tile, kv_head);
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
    for (int64_t i = 0; i < std::ssize(queries_); ++i) Finish(i);
    if (!params_.softmax.present()) return;
    ForEachBlock([&](KeyRange block) {
      for (int64_t i = 0; i < live_queries_; ++i) WriteWeights(i, block);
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
    return std::span(output_).subspan(i * params_.v_head_dim, params_.v_head_dim);
  }

  void Begin(Tile tile, int32_t kv_head) {
    batch_ = tile.batch;
    kv_head_ = kv_head;
    sequence_ = params_.sequence(batch_);
    queries_.resize(std::min(kTileQueries, sequence_.q_rows * group_ - tile.first_query));
    for (int64_t index = tile.first_query; Query& query : queries_) {
      query = {.row = static_cast<int32_t>(index / group_),
               .head = static_cast<int32_t>(kv_head * group_ + index % group_)};
      ++index;
    }
    live_queries_ =
        std::clamp<int64_t>(sequence_.q_len * group_ - tile.first_query, 0, std::ssize(queries_));
    output_.assign(queries_.size() * params_.v_head_dim, 0);
    q_.resize(live_queries_ * params_.head_dim);
    for (int64_t i = 0; i < live_queries_; ++i) {
      Load(params_.q, RowOffset(params_.q, queries_[i]), params_.head_dim,
           &q_[i * params_.head_dim]);
    }
  }

  // Calls body(block) with q x k in scores_, for each block that a query may see.
  template <typename Body>
  void ForEachBlock(Body body) {
    if (live_queries_ == 0) return;
    const KeyRange keys =
        VisibleKeys(params_, sequence_, queries_[0].row, queries_[live_queries_ - 1].row);
    for (int32_t key = keys.begin; key < keys.end; key += kBlockKeys) {
      const KeyRange block{.begin = key, .end = std::min(key + kBlockKeys, keys.end)};
      const GemmInput<Real> k = LoadBlock(params_.k, params_.head_dim, block);
      scores_.resize(live_queries_ * (block.end - key));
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
    block_.resize(std::max<size_t>(block_.size(), (block.end - block.begin) * stride));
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

  // Makes query i's visible scores final, and sets its others to a weight of 0.
  VisibleScores Adjust(int64_t i, KeyRange block) {
    const Query& query = queries_[i];
    const KeyRange keys = VisibleKeys(params_, sequence_, query.row);
    const int32_t begin = std::clamp(keys.begin, block.begin, block.end);
    const int32_t end = std::clamp(keys.end, block.begin, block.end);
    const auto row = std::span(scores_).subspan(i * (block.end - block.begin));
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

  void Drop(const Query& query, VisibleScores weights) const {
    if (params_.dropout == 0) return;
    const Dropout dropout(params_, batch_, query.head);
    uint32_t kept = 0;
    for (int32_t key = weights.first_key; Real& weight : weights.scores) {
      const bool draws = key == weights.first_key || key % Dropout::kKeysPerDraw == 0;
      kept = draws ? dropout.KeptBits(query.row, key) : kept >> 1;
      if ((kept & 1) == 0) weight = 0;
      ++key;
    }
  }

  // Turns query i's scores into weights, and rescales its output to their reference.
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

  void WriteWeights(int64_t i, KeyRange block) {
    const Query& query = queries_[i];
    const VisibleScores visible = Adjust(i, block);
    Exponentiate(visible.scores, query.max);
    Drop(query, visible);
    const AttentionTensor& softmax = params_.softmax;
    const int64_t offset = softmax.Offset(batch_, query.row, query.head);
    Store(softmax, offset + visible.first_key * softmax.last_stride, visible.scores, query.factor);
  }

  const AttentionParams& params_;
  const int64_t group_;

  int32_t batch_ = 0;
  int32_t kv_head_ = 0;
  Sequence sequence_;
  std::vector<Query> queries_;
  int64_t live_queries_ = 0;  // The others are padding.
  std::vector<Real> q_, block_, scores_, output_;
};

}  // namespace

template <typename Real>
void MathAttention(const AttentionParams& params, Workers& workers) {
  const int64_t group = params.q_heads / params.kv_heads;
  std::vector<Tile> tiles;
  for (int32_t batch = 0; batch < params.batch; ++batch) {
    for (int64_t first = 0; first < params.sequence(batch).q_rows * group; first += kTileQueries) {
      tiles.push_back({.batch = batch, .first_query = first});
    }
  }
  // Late rows go first, since under a causal mask they take longest.
  std::ranges::reverse(tiles);

  constexpr int64_t kScoresPerPiece = 1 << 10;
  const int64_t tile_scores = std::min(kTileQueries, params.q_rows * group) * params.max_kv_len;
  workers.ParallelFor(std::ssize(tiles) * params.kv_heads, kScoresPerPiece / (tile_scores + 1),
                      [&](int64_t begin, int64_t end) {
                        TileRunner<Real> runner(params);
                        for (int64_t item = begin; item < end; ++item) {
                          runner.Run(tiles[item / params.kv_heads],
                                     static_cast<int32_t>(item % params.kv_heads));
                        }
                      });
}

template void MathAttention<float>(const AttentionParams&, Workers&);
template void MathAttention<double>(const AttentionParams&, Workers&);

}  // namespace kernelwire::cpu
