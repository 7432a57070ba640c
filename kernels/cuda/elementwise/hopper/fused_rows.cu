// A block takes one row, and reads it once. Thread t holds vectors t, t + threads, and so on, so
// that the lanes of a warp hold adjacent ones, and find a block's largest magnitude by shuffles.

#include <algorithm>
#include <bit>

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

CUTE_DEVICE int IndexOf(int vector) { return static_cast<int>(vector * blockDim.x + threadIdx.x); }

CUTE_DEVICE bool IsInRow(const FusedRows& args, int vector) {
  return IndexOf(vector) * kVectorElements < args.length;
}

CUTE_DEVICE uint4* RowOf(const FusedRows::Rows& rows) {
  return reinterpret_cast<uint4*>(static_cast<uint16_t*>(rows.data) + blockIdx.x * rows.stride);
}

CUTE_DEVICE void Load(const FusedRows& args, const FusedRows::Rows& from, RowPart& part) {
  const uint4* row = RowOf(from);
#pragma unroll
  for (int v = 0; v < kVectorsPerThread; ++v) {
    part[v] = make_uint4(0, 0, 0, 0);
    if (IsInRow(args, v)) part[v] = row[IndexOf(v)];
  }
}

CUTE_DEVICE void Store(const FusedRows& args, const FusedRows::Rows& to, const RowPart& part) {
  uint4* row = RowOf(to);
#pragma unroll
  for (int v = 0; v < kVectorsPerThread; ++v) {
    if (IsInRow(args, v)) row[IndexOf(v)] = part[v];
  }
}

// One block does it, since more would queue for the same lines.
CUTE_DEVICE void PrefetchScale(const FusedRows& args, const FusedRows::RmsNorm& norm) {
  if (blockIdx.x != 0 || norm.scale.data == nullptr) return;
  for (int v = 0; IsInRow(args, v); ++v) {
    asm volatile("prefetch.global.L2 [%0];" : : "l"(RowOf(norm.scale) + IndexOf(v)));
  }
}

// Replaces each vector in the row by change(vector) * factors, or without them by change(vector).
template <DataType kType, typename Change>
CUTE_DEVICE void Multiply(const FusedRows& args, RowPart& part, Change change, bool has_factors,
                          const RowPart& factors) {
#pragma unroll
  for (int v = 0; v < kVectorsPerThread; ++v) {
    if (!IsInRow(args, v)) continue;
    FloatVector<kType> vector(part[v]);
    change(vector.elements);
    if (has_factors) {
      const FloatVector<kType> other(factors[v]);
#pragma unroll
      for (int i = 0; i < kVectorElements; ++i) vector.elements[i] *= other.elements[i];
    }
    part[v] = vector.Round();
  }
}

template <DataType kType>
CUTE_DEVICE void Normalize(const FusedRows& args, const FusedRows::RmsNorm& norm, RowPart& part) {
  RowPart scale = {};
  if (norm.scale.data != nullptr) Load(args, norm.scale, scale);
  float sum = 0;
#pragma unroll
  for (const uint4& codes : part) {
    const FloatVector<kType> vector(codes);
#pragma unroll
    for (const float element : vector.elements) sum += element * element;
  }
  sum = ThreadGroup().Reduce(sum, [](float a, float b) { return a + b; });
  const float factor = Rsqrt(Quotient(sum, static_cast<float>(args.length)) + norm.epsilon);
  const auto normalize = [factor](float (&elements)[kVectorElements]) {
#pragma unroll
    for (float& element : elements) element *= factor;
  };
  Multiply<kType>(args, part, normalize, norm.scale.data != nullptr, scale);
}

template <DataType kType>
CUTE_DEVICE void AddResidual(const FusedRows& args, RowPart& part) {
  RowPart residual;
  Load(args, args.residual, residual);
  if (args.first_norm.present) Normalize<kType>(args, args.first_norm, part);
#pragma unroll
  for (int v = 0; v < kVectorsPerThread; ++v) {
    if (!IsInRow(args, v)) continue;
    FloatVector<kType> sum(part[v]);
    const FloatVector<kType> other(residual[v]);
#pragma unroll
    for (int i = 0; i < kVectorElements; ++i) sum.elements[i] += other.elements[i];
    part[v] = sum.Round();
  }
  Store(args, args.sum, part);
}

template <DataType kType>
CUTE_DEVICE void Gate(const FusedRows& args, const FastActivation& activation, RowPart& part) {
  RowPart up;
  Load(args, args.up, up);
  const auto activate = [&](float (&elements)[kVectorElements]) { activation.ApplyTo(elements); };
  Multiply<kType>(args, part, activate, true, up);
}

// As integers, magnitudes keep their order, and NaN is the largest.
CUTE_DEVICE uint32_t LargestMagnitude(uint4 codes) {
  constexpr uint32_t kNoSigns = 0x7FFF7FFF;
  const uint32_t pair = __vmaxu2(__vmaxu2(codes.x & kNoSigns, codes.y & kNoSigns),
                                 __vmaxu2(codes.z & kNoSigns, codes.w & kNoSigns));
  return max(pair & 0xFFFF, pair >> 16);
}

// x / scale, rounded as a division rounds it, from the reciprocal and one correction.
CUTE_DEVICE float Divide(float x, float scale, float reciprocal) {
  const float guess = x * reciprocal;
  const float corrected = fmaf(fmaf(-guess, scale, x), reciprocal, guess);
  return guess == 0 ? guess : corrected;  // Keeps the sign of 0, and 0 for an infinite scale.
}

template <DataType kType>
CUTE_DEVICE uint2 Quantize(uint4 codes, float scale) {
  const FloatVector<kType> vector(codes);
  const float reciprocal = __frcp_rn(scale);
  const auto pair = [&](int i) {
    uint16_t bytes;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;"
        : "=h"(bytes)
        : "f"(Divide(vector.elements[i + 1], scale, reciprocal)),
          "f"(Divide(vector.elements[i], scale, reciprocal)));
    return uint32_t{bytes};
  };
  return {pair(0) | pair(2) << 16, pair(4) | pair(6) << 16};
}

template <DataType kType>
CUTE_DEVICE void StoreQuantized(const FusedRows& args, const RowPart& part) {
  const ThreadGroup group;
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
    if (threadIdx.x == 0) args.scales[blockIdx.x] = scale;
  }

  const int lanes = args.block_size / kVectorElements;
  const int64_t first_vector = int64_t{blockIdx.x} * (args.length / kVectorElements);
#pragma unroll
  for (int v = 0; v < kVectorsPerThread; ++v) {
    const int64_t index = first_vector + IndexOf(v);
    if (!is_one_block) {
      scale = scale_for(group.ReduceLanes(LargestMagnitude(part[v]), larger, lanes));
      if (IsInRow(args, v) && (index & (lanes - 1)) == 0) {
        args.scales[index >> (__ffs(lanes) - 1)] = scale;
      }
    }
    if (IsInRow(args, v)) static_cast<uint2*>(args.y.data)[index] = Quantize<kType>(part[v], scale);
  }
}

template <DataType kType>
__global__ void __launch_bounds__(kMaxThreads, 1)
    ProcessRows(const __grid_constant__ FusedRows args, const FastActivation activation) {
  // Nothing promises that cuBLASLt waits before it reads the scales.
  if (args.scales == nullptr) AdmitNextKernel();
  PrefetchScale(args, args.first_norm);
  PrefetchScale(args, args.norm);
  AwaitEarlierKernels();

  RowPart part;
  Load(args, args.x, part);
  if (args.residual.data != nullptr) AddResidual<kType>(args, part);
  if (args.up.data != nullptr) {
    Gate<kType>(args, activation, part);
  } else if (args.norm.present) {
    Normalize<kType>(args, args.norm, part);
  }
  if (args.scales != nullptr) {
    StoreQuantized<kType>(args, part);
  } else if (args.y.data != nullptr) {
    Store(args, args.y, part);
  }
}

}  // namespace

cudaError_t LaunchFusedRows(const FusedRows& args, const Launch& launch) {
  // Few rows leave multiprocessors idle, and finish soonest with a vector for each thread.
  const int per_thread = args.rows < launch.multiprocessors ? 1 : kVectorsPerThread;
  const auto wanted = static_cast<unsigned>(CeilDiv(args.length, per_thread * kVectorElements));
  const Grid grid{
      .blocks = dim3(static_cast<unsigned>(args.rows)),
      .threads = std::clamp(static_cast<int>(std::bit_ceil(wanted)), kWarpSize, kMaxThreads)};
  const FastActivation activation(args.activation);
  return args.type == DataType::kFloat16
             ? LaunchKernel<ProcessRows<DataType::kFloat16>>(grid, launch, args, activation)
             : LaunchKernel<ProcessRows<DataType::kBFloat16>>(grid, launch, args, activation);
}

}  // namespace kernelwire::cuda::hopper
