// A group of threads takes one row, and reads it once. Member t holds vectors t, t + members, and
// so on, so that the lanes of a warp hold adjacent ones, and find a block's largest magnitude by
// shuffles.

#include <algorithm>
#include <bit>
#include <functional>

#include "kernels/cuda/elementwise/divisor.cuh"
#include "kernels/cuda/elementwise/hopper/fused_rows.h"
#include "kernels/cuda/hopper/launch.cuh"
#include "kernels/cuda/matmul/hopper/activate.cuh"
#include "kernels/cuda/matmul/hopper/row_norm.cuh"
#include "kernels/cuda/thread_group.cuh"

namespace kernelwire::cuda::hopper {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int kVectorsPerThread = 4;
static_assert(kMaxThreads * kVectorsPerThread * kVectorElements == kMaxFusedRowLength);
static_assert(kVectorElements == kLeastQuantizedBlock);

// A thread's part of a row. Vectors past the row's end are zeros.
using RowPart = uint4[kVectorsPerThread];

// The threads that share a row: a whole block, or a power of two of one warp's lanes.
class Group {
 public:
  CUTE_DEVICE Group(const FusedRows& args, int member_bits)
      : members_(1 << member_bits),
        rank_(static_cast<int>(threadIdx.x) & (members_ - 1)),
        row_(blockIdx.x * (blockDim.x >> member_bits) + (threadIdx.x >> member_bits)),
        vectors_(row_ < args.rows ? args.length / kVectorElements : 0) {}

  CUTE_DEVICE uint32_t row() const { return row_; }
  CUTE_DEVICE int IndexOf(int vector) const { return vector * members_ + rank_; }
  CUTE_DEVICE bool Has(int vector) const { return IndexOf(vector) < vectors_; }

  // Calls visit(vector) for those that are in the row.
  template <typename Visit>
  CUTE_DEVICE void ForEachVector(Visit visit) const {
#pragma unroll
    for (int v = 0; v < kVectorsPerThread; ++v) {
      if (Has(v)) visit(v);
    }
  }

  CUTE_DEVICE uint4* At(const FusedRows::Rows& rows, int vector) const {
    return reinterpret_cast<uint4*>(static_cast<uint16_t*>(rows.data) + row_ * rows.stride) +
           IndexOf(vector);
  }

  CUTE_DEVICE void Load(const FusedRows::Rows& from, RowPart& part) const {
#pragma unroll
    for (uint4& codes : part) codes = {};
    if (from.data != nullptr) ForEachVector([&](int v) { part[v] = *At(from, v); });
  }

  CUTE_DEVICE void Store(const FusedRows::Rows& to, const RowPart& part) const {
    if (to.data != nullptr) ForEachVector([&](int v) { *At(to, v) = part[v]; });
  }

  template <typename T, typename Merge>
  CUTE_DEVICE T Reduce(T value, Merge merge) const {
    const ThreadGroup block;
    return members_ > kWarpSize ? block.Reduce(value, merge)
                                : block.ReduceLanes(value, merge, members_);
  }

 private:
  int members_;
  int rank_;
  uint32_t row_;
  int vectors_;
};

// One group does it, since more would queue for the same lines.
CUTE_DEVICE void PrefetchWeights(const Group& group, const FusedRows::Norm& norm) {
  const auto prefetch = [&](const FusedRows::Rows& weights) {
    if (group.row() != 0 || weights.data == nullptr) return;
    group.ForEachVector([&](int v) {
      asm volatile("prefetch.global.L2 [%0];" : : "l"(group.At(weights, v)));
    });
  };
  prefetch(norm.scale);
  prefetch(norm.bias);
}

// Replaces each of a vector's elements by combine(element, that of `other`).
template <DataType kType, typename Combine>
CUTE_DEVICE void CombineWith(FloatVector<kType>& vector, uint4 other, Combine combine) {
  const FloatVector<kType> others(other);
#pragma unroll
  for (int i = 0; i < kVectorElements; ++i) {
    vector.elements[i] = combine(vector.elements[i], others.elements[i]);
  }
}

template <DataType kType>
CUTE_DEVICE void Normalize(const Group& group, const FusedRows::Norm& norm, int length,
                           RowPart& part) {
  // With few rows a thread has only these, and would otherwise wait for them after the sums.
  const auto first_of = [&](const FusedRows::Rows& weights) {
    return weights.data != nullptr && group.Has(0) ? *group.At(weights, 0) : uint4{};
  };
  const uint4 first_scale = first_of(norm.scale);
  const uint4 first_bias = first_of(norm.bias);
  const auto mean_of = [&](auto term) {
    float sum = 0;
    group.ForEachVector([&](int v) {
      const FloatVector<kType> vector(part[v]);
#pragma unroll
      for (const float element : vector.elements) sum += term(element);
    });
    return Quotient(group.Reduce(sum, std::plus()), static_cast<float>(length));
  };
  // The variance takes a pass of its own: E[x^2] - E[x]^2 cancels when the mean is large.
  const float center = norm.centered ? mean_of([](float x) { return x; }) : 0;
  const float variance = mean_of([&](float x) { return (x - center) * (x - center); });
  const float factor = Rsqrt(variance + norm.epsilon);
  group.ForEachVector([&](int v) {
    FloatVector<kType> vector(part[v]);
#pragma unroll
    for (float& element : vector.elements) element = (element - center) * factor;
    const auto apply = [&](const FusedRows::Rows& weights, uint4 first, auto combine) {
      if (weights.data == nullptr) return;
      CombineWith(vector, v == 0 ? first : *group.At(weights, v), combine);
    };
    apply(norm.scale, first_scale, std::multiplies());
    apply(norm.bias, first_bias, std::plus());
    part[v] = vector.Round();
  });
}

template <DataType kType>
CUTE_DEVICE void AddResidual(const Group& group, const FusedRows& args, RowPart& part) {
  RowPart residual;
  group.Load(args.residual, residual);
  if (args.first_norm.present) Normalize<kType>(group, args.first_norm, args.length, part);
  group.ForEachVector([&](int v) {
    FloatVector<kType> sum(part[v]);
    CombineWith(sum, residual[v], std::plus());
    part[v] = sum.Round();
  });
  group.Store(args.sum, part);
}

template <DataType kType>
CUTE_DEVICE void Gate(const Group& group, const FusedRows& args, const FastActivation& activation,
                      RowPart& part) {
  RowPart up;
  group.Load(args.up, up);
  group.ForEachVector([&](int v) {
    FloatVector<kType> vector(part[v]);
    activation.ApplyTo(vector.elements);
    CombineWith(vector, up[v], std::multiplies());
    part[v] = vector.Round();
  });
}

// As integers, magnitudes keep their order, and NaN is the largest.
CUTE_DEVICE uint32_t LargestMagnitude(uint4 codes) {
  constexpr uint32_t kNoSigns = 0x7FFF7FFF;
  const uint32_t pair = __vmaxu2(__vmaxu2(codes.x & kNoSigns, codes.y & kNoSigns),
                                 __vmaxu2(codes.z & kNoSigns, codes.w & kNoSigns));
  return max(pair & 0xFFFF, pair >> 16);
}

template <DataType kType>
CUTE_DEVICE uint2 Quantize(uint4 codes, float scale) {
  const FloatVector<kType> vector(codes);
  const ScaleDivisor divisor(scale);
  const auto pair = [&](int i) {
    uint16_t bytes;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;"
        : "=h"(bytes)
        : "f"(vector.elements[i + 1] / divisor), "f"(vector.elements[i] / divisor));
    return uint32_t{bytes};
  };
  return {pair(0) | pair(2) << 16, pair(4) | pair(6) << 16};
}

template <DataType kType>
CUTE_DEVICE void StoreQuantized(const Group& group, const FusedRows& args, const RowPart& part) {
  const auto larger = [](uint32_t a, uint32_t b) { return max(a, b); };
  const auto scale_for = [&](uint32_t magnitude) {
    float largest, unused;
    DecodePair<kType>(magnitude, largest, unused);
    return Max(largest / args.limit, args.least_scale);
  };
  const bool is_one_block = args.block_size == args.length;
  float scale = 0;
  if (is_one_block) {
    uint32_t magnitude = 0;
#pragma unroll
    for (const uint4& codes : part) magnitude = larger(magnitude, LargestMagnitude(codes));
    scale = scale_for(group.Reduce(magnitude, larger));
    if (group.IndexOf(0) == 0 && group.Has(0)) args.scales[group.row()] = scale;
  }

  const int lanes = args.block_size / kVectorElements;
  const int64_t first_vector = int64_t{group.row()} * (args.length / kVectorElements);
#pragma unroll
  for (int v = 0; v < kVectorsPerThread; ++v) {
    const int64_t index = first_vector + group.IndexOf(v);
    if (!is_one_block) {
      scale = scale_for(ThreadGroup().ReduceLanes(LargestMagnitude(part[v]), larger, lanes));
      if (group.Has(v) && (index & (lanes - 1)) == 0) {
        args.scales[index >> (__ffs(lanes) - 1)] = scale;
      }
    }
    if (group.Has(v)) static_cast<uint2*>(args.y.data)[index] = Quantize<kType>(part[v], scale);
  }
}

template <DataType kType>
__global__ void __launch_bounds__(kMaxThreads, 1)
    ProcessRows(const __grid_constant__ FusedRows args, const FastActivation activation,
                const int member_bits) {
  // Nothing promises that cuBLASLt waits before it reads the scales.
  if (args.scales == nullptr) AdmitNextKernel();
  const Group group(args, member_bits);
  PrefetchWeights(group, args.first_norm);
  PrefetchWeights(group, args.norm);
  AwaitEarlierKernels();

  RowPart part;
  group.Load(args.x, part);
  if (args.residual.data != nullptr) AddResidual<kType>(group, args, part);
  if (args.up.data != nullptr) {
    Gate<kType>(group, args, activation, part);
  } else if (args.norm.present) {
    Normalize<kType>(group, args.norm, args.length, part);
  }
  if (args.scales != nullptr) {
    StoreQuantized<kType>(group, args, part);
  } else {
    group.Store(args.y, part);
  }
}

}  // namespace

cudaError_t LaunchFusedRows(const FusedRows& args, const Launch& launch) {
  constexpr int kThreadsOfSmallGroups = 4 * kWarpSize;
  // Few rows leave multiprocessors idle, and finish soonest with a vector for each thread.
  const int per_thread = args.rows < launch.multiprocessors ? 1 : kVectorsPerThread;
  const auto wanted = static_cast<unsigned>(CeilDiv(args.length, per_thread * kVectorElements));
  // The vectors of a quantized block need a lane each.
  const int least = args.block_size == args.length ? 1 : args.block_size / kVectorElements;
  const int members = std::clamp(static_cast<int>(std::bit_ceil(wanted)), least, kMaxThreads);
  const int threads = members > kWarpSize ? members : kThreadsOfSmallGroups;
  const Grid grid{.blocks = dim3(static_cast<unsigned>(CeilDiv(args.rows, threads / members))),
                  .threads = threads};
  const FastActivation activation(args.activation);
  const auto run =
      args.type == DataType::kFloat16
          ? LaunchKernel<ProcessRows<DataType::kFloat16>, FusedRows, FastActivation, int>
          : LaunchKernel<ProcessRows<DataType::kBFloat16>, FusedRows, FastActivation, int>;
  return run(grid, launch, args, activation, std::countr_zero<unsigned>(members));
}

}  // namespace kernelwire::cuda::hopper
