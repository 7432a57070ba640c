#pragma once

// The rows of a in shared memory: normalized, in the order of the widened weights, and padded with
// zeros to whole steps. The norm's scale follows them.
//
// In bfloat16, which has the range for it, an RMS norm's factor can wait for the sums. The workers
// then only multiply the row into the scale's place, and the finishers work out the factor.

#include <cstdint>
#include <cute/arch/copy_sm90_tma.hpp>

#include "kernels/cuda/hopper/pipeline.cuh"
#include "kernels/cuda/matmul/hopper/gemv/config.cuh"
#include "kernels/cuda/matmul/hopper/row_norm.cuh"

namespace kernelwire::cuda::hopper::gemv {

template <typename Format>
class Activations {
  static constexpr int kStepVectors = Format::kStepElements / kVectorElements;
  static constexpr bool kIsBFloat16 = Format::kType == DataType::kBFloat16;
  using Vector = FloatVector<Format::kType>;

 public:
  struct Shared {
    alignas(16) float of_warps[3][kWorkerWarps];  // For each of the reductions.
    uint64_t arrived;
  };

  static int Bytes(const Plan& plan) {
    return RowsAndScale(plan) * plan.steps * kStepVectors * sizeof(uint4);
  }

  static bool CanDefer(const RowNorm& norm) {
    return kIsBFloat16 && norm.present && !norm.centered && norm.scale != nullptr &&
           norm.bias == nullptr;
  }

  CUTE_DEVICE Activations(const Plan& plan, Shared& shared) : plan_(plan), shared_(shared) {}

  // One warp of finishers calls these two: the first before SetUp, and the second once the earlier
  // kernels have written a. Bulk copies do not queue behind the rings' copies.
  CUTE_DEVICE void FetchScale() const {
    if (Lane() == 0) {
      Barrier::init(&shared_.arrived, 1);
      cutlass::arch::fence_view_async_shared();
      Barrier::arrive_and_expect_tx(&shared_.arrived, RowsAndScale(plan_) * 2 * plan_.k);
      if (plan_.norm.scale != nullptr) Copy(plan_.norm.scale, 1);
    }
    __syncwarp();
  }
  CUTE_DEVICE void FetchRows() const {
    if (Lane() < plan_.rows)
      Copy(static_cast<const uint16_t*>(plan_.a.data) + Lane() * plan_.a.stride, Lane());
  }

  // All the finishers call it, after those two. It multiplies the sums.
  CUTE_DEVICE float DeferredFactor() const {
    if (!defers()) return 1;
    AllFinishers::Wait();
    Barrier::wait(&shared_.arrived, 0);
    const float mean = Mean<AllFinishers>(threadIdx.x - kWorkers, shared_.of_warps[0],
                                          [](float x) { return x * x; });
    return Rsqrt(mean + plan_.norm.epsilon);
  }

  // The workers call these two: the first before SetUp, and the second after it.
  CUTE_DEVICE void Pad() const {
    const uint32_t index = plan_.k / kVectorElements + threadIdx.x;
    if (index >= RowVectors()) return;
#pragma unroll 1
    for (uint32_t row = 0; row < RowsAndScale(plan_); ++row) Row(row)[index] = {};
  }
  // Returns the factor by which the products will be too small.
  CUTE_DEVICE float Prepare() const {
    uint4* const prepared = vectors();
    const uint32_t count = plan_.rows * RowVectors();
    uint32_t exponents = 0;
    const auto finish = [&](uint4 vector) {
      if constexpr (Format::kIsTiny) {
        for (const uint32_t pair : {vector.x, vector.y, vector.z, vector.w})
          exponents = __vmaxu2(exponents, pair & 0x7F807F80);
      }
      return Format::Widener::Permute(vector);
    };
    Barrier::wait(&shared_.arrived, 0);
    if (defers()) {
      Transform(prepared, count,
                [&](uint32_t index) { return finish(Multiply(Row(0)[index], prepared[index])); });
    } else if (plan_.norm.present) {
      Normalize(finish);
    } else if constexpr (Format::kBits == 4) {
      Transform(prepared, count, [&](uint32_t index) { return finish(prepared[index]); });
    }
    float factor = Format::Widener::kDivisor;
    if constexpr (Format::kIsTiny) {
      const int exponent = min(Headroom(exponents), kTinyExponent);
      const uint32_t pair = (127 + exponent) * 0x00800080;
      Transform(prepared, count, [&](uint32_t index) {
        return Multiply(prepared[index], {pair, pair, pair, pair});
      });
      factor = __int_as_float((127 + kTinyExponent - exponent) << 23);
    }
    AllWorkers::Wait();
    return factor;
  }

  // The first row that Prepare leaves.
  CUTE_DEVICE uint4* vectors() const { return Row(defers() ? 1 : 0); }

 private:
  CUTE_HOST_DEVICE static uint32_t RowsAndScale(const Plan& plan) {
    return plan.rows + (plan.norm.scale != nullptr ? 1 : 0);
  }
  CUTE_DEVICE bool defers() const { return kIsBFloat16 && plan_.defers_norm; }
  CUTE_DEVICE uint32_t RowVectors() const { return plan_.steps * kStepVectors; }
  CUTE_DEVICE uint4* Row(uint32_t row) const {
    return DynamicMemory() + plan_.ring_vectors + row * RowVectors();
  }

  CUTE_DEVICE void Copy(const void* from, uint32_t row) const {
    cute::SM90_BULK_COPY_G2S::copy(from, &shared_.arrived, Row(row), 2 * plan_.k);
  }

  CUTE_DEVICE static uint4 Multiply(uint4 a, uint4 b) {
    constexpr DataType kType = Format::kType;
    return {MultiplyPairs<kType>(a.x, b.x), MultiplyPairs<kType>(a.y, b.y),
            MultiplyPairs<kType>(a.z, b.z), MultiplyPairs<kType>(a.w, b.w)};
  }

  // Sets to[index] to make(index). A worker always has the same indices, and so needs no barrier
  // between its passes. It takes two at a time, to wait for shared memory half as often.
  template <typename Make>
  CUTE_DEVICE static void Transform(uint4* to, uint32_t count, Make make) {
#pragma unroll 1
    for (uint32_t first = threadIdx.x; first < count; first += 2 * kWorkers) {
      const uint32_t second = first + kWorkers < count ? first + kWorkers : first;
      const uint4 made[] = {make(first), make(second)};
      to[first] = made[0];
      to[second] = made[1];
    }
  }

  // Of term(x) over the first row. All of `Group` call it, each with its place among them.
  template <typename Group, typename Term>
  CUTE_DEVICE float Mean(uint32_t thread, float* of_warps, Term term) const {
    float sum = 0;
#pragma unroll 2
    for (uint32_t index = thread; index < plan_.k / kVectorElements; index += Group::kThreads) {
      for (const float x : Vector(Row(0)[index]).elements) sum += term(x);
    }
#pragma unroll
    for (int distance = 16; distance > 0; distance /= 2) sum += __shfl_xor_sync(~0U, sum, distance);
    if (Lane() == 0) of_warps[thread / kWarpSize] = sum;
    Group::Wait();
    sum = of_warps[0];
#pragma unroll
    for (int warp = 1; warp < Group::kThreads / kWarpSize; ++warp) sum += of_warps[warp];
    return Quotient(sum, static_cast<float>(plan_.k));
  }

  template <typename Finish>
  CUTE_DEVICE void Normalize(Finish finish) const {
    const RowNorm& norm = plan_.norm;
    const auto mean = [&](int pass, auto term) {
      return Mean<AllWorkers>(threadIdx.x, shared_.of_warps[pass], term);
    };
    // The variance takes a pass of its own: E[x^2] - E[x]^2 cancels when the mean is large.
    const float center = norm.centered ? mean(0, [](float x) { return x; }) : 0;
    const float variance = mean(1, [&](float x) { return (x - center) * (x - center); });
    const float factor = Rsqrt(variance + norm.epsilon);
    Transform(Row(0), plan_.k / kVectorElements, [&](uint32_t index) {
      Vector y(Row(0)[index]);
      for (float& element : y.elements) element = (element - center) * factor;
      if (norm.scale != nullptr) {
        const Vector factors(Row(1)[index]);
        for (int i = 0; i < kVectorElements; ++i) y.elements[i] *= factors.elements[i];
      }
      if (norm.bias != nullptr) {
        const Vector terms(static_cast<const uint4*>(norm.bias)[index]);
        for (int i = 0; i < kVectorElements; ++i) y.elements[i] += terms.elements[i];
      }
      return finish(y.Round());
    });
  }

  // How often all the workers' bfloat16s can be doubled, given the largest pair of exponents of
  // each.
  CUTE_DEVICE int Headroom(uint32_t exponents) const {
    auto* const of_warps = reinterpret_cast<uint32_t*>(shared_.of_warps[2]);
    exponents = __reduce_max_sync(~0U, max(exponents >> 16, exponents & 0xFFFF));
    if (Lane() == 0) of_warps[Warp()] = exponents;
    AllWorkers::Wait();
    return max(254 - static_cast<int>(__reduce_max_sync(~0U, of_warps[Lane() % kWorkerWarps]) >> 7),
               0);
  }

  const Plan& plan_;
  Shared& shared_;
};

}  // namespace kernelwire::cuda::hopper::gemv
