// Attention without tensor cores: math, and mem_efficient for what its other kernels do not take.
// Both products go through two 64 x 64 tiles in shared memory, and a thread sums 4 x 4 of each.

#include "kernels/common/attention/dropout.h"
#include "kernels/common/fragment.h"
#include "kernels/cuda/attention/attention.h"
#include "kernels/cuda/attention/portable/query_tile.cuh"
#include "kernels/cuda/attention/portable/shared_tile.cuh"

namespace kernelwire::cuda {
namespace {

constexpr int kTile = 64;
constexpr int kPatch = 4;
constexpr int kThreadsPerRow = kTile / kPatch;
constexpr int kThreads = kThreadsPerRow * kThreadsPerRow;

// Tiles of the output that a thread's registers hold. Wider heads take more passes over the keys.
template <typename Real>
constexpr int kOutputTiles = 16 / sizeof(Real);

// A thread's part of a tile.
template <typename Real>
struct Patch {
  __device__ __forceinline__ static int Row(int i) {
    return static_cast<int>(threadIdx.x / kThreadsPerRow) * kPatch + i;
  }
  __device__ __forceinline__ static int Column(int j) {
    return static_cast<int>(threadIdx.x % kThreadsPerRow) * kPatch + j;
  }

  template <typename Visit>
  __device__ __forceinline__ void ForEach(Visit visit) {
#pragma unroll
    for (int i = 0; i < kPatch * kPatch; ++i) {
      visit(at[i / kPatch][i % kPatch], i / kPatch, i % kPatch);
    }
  }

  Real at[kPatch][kPatch] = {};
};

// The operands of a product, both indexed by K first.
template <typename Real>
struct Operands {
  __device__ __forceinline__ void AddProductTo(Patch<Real>& sum, int k_step) const {
#pragma unroll 4
    for (int k = 0; k < k_step; ++k) {
      sum.ForEach([&](Real& element, int i, int j) {
        element += left[k][Patch<Real>::Row(i)] * right[k][Patch<Real>::Column(j)];
      });
    }
  }

  // The padding spreads transposed stores over the banks.
  alignas(16) Real left[kTile][kTile + kPatch];
  alignas(16) Real right[kTile][kTile + kPatch];
};

// Calls put(row, column, element) for a tile of `tensor`. row_offset(row) is negative for a row
// that is to read as zeros, as the columns from `width` on do.
template <typename Real, typename RowOffset, typename Put>
__device__ __forceinline__ void LoadTile(const AttentionTensor& tensor, int32_t first_column,
                                         int32_t width, RowOffset row_offset, Put put) {
  constexpr int kLoadersPerRow = kThreads / kTile;
  const int row = static_cast<int>(threadIdx.x / kLoadersPerRow);
  const int64_t offset = row_offset(row);
#pragma unroll 4
  for (int i = 0; i < kTile / kLoadersPerRow; ++i) {
    const int column = i * kLoadersPerRow + static_cast<int>(threadIdx.x % kLoadersPerRow);
    Real element = 0;
    if (offset >= 0 && first_column + column < width) {
      const int64_t index = offset + (first_column + column) * tensor.last_stride;
      element = tensor.type == DataType::kFloat32
                    ? static_cast<const float*>(tensor.data)[index]
                    : LoadAnyElement<Real>(tensor.data, tensor.type, index);
    }
    put(row, column, element);
  }
}

template <typename Real, typename Combine>
__device__ __forceinline__ Real CombineOverRow(Real value, Combine combine) {
#pragma unroll
  for (int distance = 1; distance < kThreadsPerRow; distance *= 2) {
    value = combine(value, __shfl_xor_sync(~0U, value, distance));
  }
  return value;
}

// The work of one block. All its threads take part in every call.
template <typename Real>
class ScalarAttention {
 public:
  __device__ __forceinline__ ScalarAttention(const AttentionParams& params,
                                             const QueryTile<kTile>& tile, Operands<Real>& shared)
      : params_(params), tile_(tile), shared_(shared) {}

  // Writes kOutputTiles of o from `first_column` on, and with the first of them lse.
  __device__ __forceinline__ void Attend(int32_t first_column) {
    Patch<Real> output[kOutputTiles<Real>];
    Real sum[kPatch] = {};
#pragma unroll
    for (Real& max : max_) max = kHidden;

    for (int32_t key = tile_.keys.begin; key < tile_.keys.end; key += kTile) {
      Patch<Real> probabilities = Scores(key);
#pragma unroll
      for (int i = 0; i < kPatch; ++i) {
        const Real factor = Raise(probabilities, i);
        sum[i] *= factor;
#pragma unroll
        for (int j = 0; j < kOutputTiles<Real> * kPatch; ++j) {
          output[j / kPatch].at[i][j % kPatch] *= factor;
        }
      }
      probabilities.ForEach([&](Real& probability, int i, int /*j*/) {
        sum[i] += probability = Probability(probability, i);
      });
      Drop(probabilities, key);
      AddValues(probabilities, key, first_column, output);
    }

#pragma unroll
    for (int i = 0; i < kPatch; ++i) {
      const auto [factor, lse] =
          Rules(i).Finish(max_[i], CombineOverRow(sum[i], [](Real a, Real b) { return a + b; }));
      factor_[i] = factor;
      if (first_column == 0 && params_.lse.present() && Patch<Real>::Column(0) == 0 &&
          Row(i).query < tile_.sequence.q_rows) {
        static_cast<float*>(params_.lse.data)[tile_.RowOffset(params_.lse, Row(i))] =
            static_cast<float>(lse);
      }
    }
#pragma unroll
    for (int t = 0; t < kOutputTiles<Real>; ++t) WriteOutput(output[t], first_column + t * kTile);
  }

  // After Attend, which finds what normalizes them.
  __device__ __forceinline__ void WriteProbabilities() {
    const AttentionTensor& softmax = params_.softmax;
    for (int32_t first_key = tile_.keys.begin; first_key < tile_.keys.end; first_key += kTile) {
      Patch<Real> probabilities = Scores(first_key);
      probabilities.ForEach(
          [&](Real& probability, int i, int /*j*/) { probability = Probability(probability, i); });
      Drop(probabilities, first_key);
      probabilities.ForEach([&](Real probability, int i, int j) {
        const int32_t key = first_key + Patch<Real>::Column(j);
        if (Row(i).query >= tile_.sequence.q_len || key >= tile_.keys.end) return;
        StoreAnyElement(
            softmax.data, softmax.type,
            softmax.Offset(tile_.batch, Row(i).query, Row(i).head) + key * softmax.last_stride,
            probability * factor_[i], Overflow::kAsCast);
      });
    }
  }

 private:
  static constexpr Real kHidden = ScoreRules<Real>::kHidden;

  __device__ __forceinline__ QueryRow Row(int i) const { return tile_.Row(Patch<Real>::Row(i)); }
  __device__ __forceinline__ ScoreRules<Real> Rules(int i) const {
    return {params_, tile_.sequence, tile_.batch, Row(i).head};
  }

  __device__ __forceinline__ auto KeyRows(const AttentionTensor& cache, int32_t first_key) const {
    return [&, first_key](int row) -> int64_t {
      if (first_key + row >= tile_.keys.end) return -1;
      return KeyOffset(params_, cache, tile_.sequence, tile_.batch, tile_.kv_head, first_key + row);
    };
  }

  __device__ __forceinline__ Patch<Real> Scores(int32_t first_key) {
    const auto query_rows = [&](int tile_row) -> int64_t {
      const QueryRow row = tile_.Row(tile_row);
      return row.query < tile_.sequence.q_len ? tile_.RowOffset(params_.q, row) : -1;
    };
    Patch<Real> scores;
    for (int32_t column = 0; column < params_.head_dim; column += kTile) {
      __syncthreads();
      LoadTile<Real>(params_.q, column, params_.head_dim, query_rows,
                     [&](int row, int k, Real element) { shared_.left[k][row] = element; });
      LoadTile<Real>(params_.k, column, params_.head_dim, KeyRows(params_.k, first_key),
                     [&](int key, int k, Real element) { shared_.right[k][key] = element; });
      __syncthreads();
      shared_.AddProductTo(scores, min(kTile, params_.head_dim - column));
    }
    const Real scale = Rules(0).scale();
    scores.ForEach([&](Real& score, int i, int j) {
      const int32_t key = first_key + Patch<Real>::Column(j);
      const bool visible = Row(i).query < tile_.sequence.q_len &&
                           VisibleKeys(params_, tile_.sequence, Row(i).query).Contains(key);
      score = visible ? score * scale : kHidden;
      if (visible && AltersScores(params_)) score = Alter(Rules(i), score, Row(i).query, key);
    });
    return scores;
  }

  __device__ __noinline__ static Real Alter(ScoreRules<Real> rules, Real score, int32_t row,
                                            int32_t key) {
    return rules.Apply(score, row, key);
  }

  // Takes row i's scores into its maximum, and returns what rescales its earlier probabilities.
  __device__ __forceinline__ Real Raise(const Patch<Real>& scores, int i) {
    const auto larger = [](Real a, Real b) { return fmax(a, b); };
    const Real previous = max_[i];
#pragma unroll
    for (const Real score : scores.at[i]) max_[i] = larger(max_[i], score);
    max_[i] = CombineOverRow(max_[i], larger);
    return Probability(previous, i);
  }

  __device__ __forceinline__ Real Probability(Real score, int i) const {
    return exp(score - (max_[i] == kHidden ? 0 : max_[i]));
  }

  __device__ __forceinline__ void Drop(Patch<Real>& probabilities, int32_t first_key) const {
    if (params_.dropout == 0) return;
    uint32_t kept = 0;
#pragma unroll 1
    for (int bit = 0; bit < kPatch * kPatch; ++bit) {
      const int32_t key = first_key + Patch<Real>::Column(bit % kPatch);
      const QueryRow row = Row(bit / kPatch);
      kept |= uint32_t{Dropout(params_, tile_.batch, row.head).Keeps(row.query, key)} << bit;
    }
    probabilities.ForEach([&](Real& probability, int i, int j) {
      probability = kept >> (i * kPatch + j) & 1 ? probability : 0;
    });
  }

  __device__ __forceinline__ void AddValues(Patch<Real>& probabilities, int32_t first_key,
                                            int32_t first_column, Patch<Real>* output) {
    __syncthreads();
    probabilities.ForEach([&](Real probability, int i, int j) {
      shared_.left[Patch<Real>::Column(j)][Patch<Real>::Row(i)] = probability;
    });
#pragma unroll
    for (int t = 0; t < kOutputTiles<Real>; ++t) {
      const int32_t column = first_column + t * kTile;
      if (column >= params_.v_head_dim) break;
      if (t > 0) __syncthreads();
      LoadTile<Real>(params_.v, column, params_.v_head_dim, KeyRows(params_.v, first_key),
                     [&](int key, int j, Real element) { shared_.right[key][j] = element; });
      __syncthreads();
      shared_.AddProductTo(output[t], min(kTile, tile_.keys.end - first_key));
    }
  }

  __device__ __forceinline__ void WriteOutput(Patch<Real>& output, int32_t first_column) const {
    const AttentionTensor& o = params_.o;
    const Real v_scale = Rules(0).v_scale();
    output.ForEach([&](Real element, int i, int j) {
      const int32_t column = first_column + Patch<Real>::Column(j);
      if (Row(i).query >= tile_.sequence.q_rows || column >= params_.v_head_dim) return;
      StoreAnyElement(o.data, o.type, tile_.RowOffset(o, Row(i)) + column * o.last_stride,
                      factor_[i] == 0 ? 0 : element * factor_[i] * v_scale, Overflow::kAsCast);
    });
  }

  const AttentionParams& params_;
  const QueryTile<kTile>& tile_;
  Operands<Real>& shared_;
  // Of this thread's rows.
  Real max_[kPatch];
  Real factor_[kPatch];
};

template <typename Real>
__global__ void __launch_bounds__(kThreads)
    ScalarKernel(const __grid_constant__ TileArguments arguments) {
  const AttentionParams& params = arguments.params;
  const QueryTile<kTile> tile(arguments);
  if (tile.empty()) return;
  ScalarAttention<Real> attention(params, tile, *reinterpret_cast<Operands<Real>*>(SharedMemory()));
  for (int32_t column = 0; column < params.v_head_dim; column += kOutputTiles<Real> * kTile) {
    attention.Attend(column);
  }
  if (params.softmax.present()) attention.WriteProbabilities();
}

}  // namespace

template <typename Real>
cudaError_t LaunchScalarAttention(const AttentionParams& params, cudaStream_t stream) {
  return LaunchTiles({ScalarKernel<Real>, kTile, kThreads, sizeof(Operands<Real>)}, params,
                     {.stream = stream});
}

template cudaError_t LaunchScalarAttention<float>(const AttentionParams&, cudaStream_t);
template cudaError_t LaunchScalarAttention<double>(const AttentionParams&, cudaStream_t);

}  // namespace kernelwire::cuda
