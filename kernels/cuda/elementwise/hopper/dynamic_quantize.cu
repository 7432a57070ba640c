// A block takes one row, and reads it once. Thread t holds vectors t, t + threads, and so on, so
// that the lanes of a warp hold adjacent ones, and find a block's largest magnitude by shuffles.

#include <algorithm>
#include <bit>

#include "kernels/cuda/elementwise/hopper/dynamic_quantize.h"
#include "kernels/cuda/hopper/launch.cuh"
#include "kernels/cuda/matmul/hopper/activate.cuh"
#include "kernels/cuda/matmul/hopper/row_norm.cuh"
#include "kernels/cuda/thread_group.cuh"

namespace kernelwire::cuda::hopper {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int kVectorsPerThread = 4;
static_assert(kMaxThreads * kVectorsPerThread * kVectorElements == kMaxQuantizedRowLength);
static_assert(kVectorElements == kLeastQuantizedBlock);

// A thread's part of a row. Vectors past the row's end are zeros.
using RowPart = uint4[kVectorsPerThread];

CUTE_DEVICE int IndexOf(int vector) { return static_cast<int>(vector * blockDim.x + threadIdx.x); }

CUTE_DEVICE bool IsInRow(const DynamicQuantization& args, int vector) {
  return IndexOf(vector) * kVectorElements < args.length;
}

CUTE_DEVICE void Load(const DynamicQuantization& args, const void* data, int64_t stride,
                      RowPart& part) {
  const auto* row =
      reinterpret_cast<const uint4*>(static_cast<const uint16_t*>(data) + blockIdx.x * stride);
#pragma unroll
  for (int v = 0; v < kVectorsPerThread; ++v) {
    part[v] = make_uint4(0, 0, 0, 0);
    if (IsInRow(args, v)) part[v] = row[IndexOf(v)];
  }
}

// Replaces each vector in the row by change(vector) * factors, or without them by change(vector).
template <DataType kType, typename Change>
CUTE_DEVICE void Multiply(const DynamicQuantization& args, RowPart& part, Change change,
                          bool has_factors, const RowPart& factors) {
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
CUTE_DEVICE void Normalize(const DynamicQuantization& args, RowPart& part) {
  RowPart scale = {};
  if (args.norm_scale != nullptr) Load(args, args.norm_scale, 0, scale);
  float sum = 0;
#pragma unroll
  for (const uint4& codes : part) {
    const FloatVector<kType> vector(codes);
#pragma unroll
    for (const float element : vector.elements) sum += element * element;
  }
  sum = ThreadGroup().Reduce(sum, [](float a, float b) { return a + b; });
  const float factor = Rsqrt(Quotient(sum, static_cast<float>(args.length)) + args.epsilon);
  const auto normalize = [factor](float (&elements)[kVectorElements]) {
#pragma unroll
    for (float& element : elements) element *= factor;
  };
  Multiply<kType>(args, part, normalize, args.norm_scale != nullptr, scale);
}

template <DataType kType>
CUTE_DEVICE void Gate(const DynamicQuantization& args, const FastActivation& activation,
                      RowPart& part) {
  RowPart up;
  Load(args, args.up, args.up_stride, up);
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

// It admits no kernel early: nothing promises that cuBLASLt waits before it reads the scales.
template <DataType kType>
__global__ void __launch_bounds__(kMaxThreads)
    QuantizeRows(const __grid_constant__ DynamicQuantization args,
                 const FastActivation activation) {
  AwaitEarlierKernels();
  RowPart part;
  Load(args, args.x, args.x_stride, part);
  if (args.up != nullptr) {
    Gate<kType>(args, activation, part);
  } else if (args.normalizes) {
    Normalize<kType>(args, part);
  }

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
    if (IsInRow(args, v)) static_cast<uint2*>(args.y)[index] = Quantize<kType>(part[v], scale);
  }
}

}  // namespace

cudaError_t LaunchDynamicQuantization(const DynamicQuantization& args, const Launch& launch) {
  // Few rows leave multiprocessors idle, and finish soonest with a vector for each thread.
  const int per_thread = args.rows < launch.multiprocessors ? 1 : kVectorsPerThread;
  const auto wanted = static_cast<unsigned>(CeilDiv(args.length, per_thread * kVectorElements));
  const Grid grid{
      .blocks = dim3(static_cast<unsigned>(args.rows)),
      .threads = std::clamp(static_cast<int>(std::bit_ceil(wanted)), kWarpSize, kMaxThreads)};
  const FastActivation activation(args.activation);
  return args.type == DataType::kFloat16
             ? LaunchKernel<QuantizeRows<DataType::kFloat16>>(grid, launch, args, activation)
             : LaunchKernel<QuantizeRows<DataType::kBFloat16>>(grid, launch, args, activation);
}

}  // namespace kernelwire::cuda::hopper
