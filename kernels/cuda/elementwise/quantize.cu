// Quantize and dequantize between float32, float16 or bfloat16 and codes of 4 or 8 bits, when the
// elements of each fragment have one scale, or eight adjacent ones.

#include <array>
#include <cstdint>
#include <optional>
#include <type_traits>

#include "kernels/common/indexing/extent.h"
#include "kernels/common/scalar_math.h"
#include "kernels/cuda/elementwise/quantize.h"
#include "kernels/cuda/for_each.h"
#include "kernels/cuda/rowwise/chunks.cuh"

namespace kernelwire::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kFragments = 4;  // Of a thread.
using Share = Chunk<kFragmentSize, kFragments * kFragmentSize>;

// The codes of a fragment, as they lie in memory.
template <DataType kType>
struct Codes {
  static constexpr int kBits = BitsOf(kType);
  using Bits = std::conditional_t<kBits == 8, uint64_t, uint32_t>;

  __device__ static float At(Bits bits, int i) {
    return Decode<float>(kType, bits >> i * kBits & ((1U << kBits) - 1));
  }

  // As Quantization::Quantize and a saturating store.
  __device__ static Bits Of(float quotient, float zero) {
    if constexpr (IsFloat(kType)) {
      return EncodeSaturated(kType, zero == 0 ? quotient : quotient + zero);
    } else {
      // The sum's last place is 1, so it rounds, and its low bits are the integer.
      constexpr float kRounder = 0x1.8p23F;
      constexpr auto kLowest = static_cast<float>(RangeOf(kType).lowest);
      constexpr auto kHighest = static_cast<float>(RangeOf(kType).highest);
      const float clamped = Min(Max(quotient, kLowest - zero), kHighest - zero);
      const uint32_t code = __float_as_uint(clamped + kRounder + zero) & ((1U << kBits) - 1);
      return isnan(clamped) ? 0 : code;
    }
  }
};

struct Params {
  // Of the scale of element `index`.
  __device__ uint32_t ScaleOffset(uint32_t index) const {
    const uint32_t inner_index = inner.Take(index);
    uint32_t along = axis.Take(index);
    block.Take(along);
    return index * scale_strides[0] + along * scale_strides[1] + inner_index * scale_strides[2];
  }

  StridedSpan wide;
  StridedSpan scales;
  void* codes;
  const void* zero_points;  // Optional. Of the codes' type.
  Extent inner;
  Extent axis;
  Extent block;
  std::array<uint32_t, 3> scale_strides;
  bool shares_scale;  // Whether a fragment has only one.
};

// Calls visit(i, scale, zero point) for each element of the fragment that starts at `index`.
template <DataType kType, typename Visit>
__device__ void WithScales(const Params& params, uint32_t index, Visit visit) {
  using Bits = typename Codes<kType>::Bits;
  const uint32_t offset = params.ScaleOffset(index);
  Fragment<float> scales;
  Fragment<float> zeros = {};
  if (params.shares_scale) {
    const float zero =
        params.zero_points == nullptr ? 0 : LoadElement<float>(params.zero_points, kType, offset);
    const float scale = LoadAnyElement<float>(params.scales.data, params.scales.type, offset);
    ForEachIndex([&](int i) { scales[i] = scale, zeros[i] = zero; });
  } else {
    scales = params.scales.LoadFragment<float>(offset);
    if (params.zero_points != nullptr) {
      const Bits bits = static_cast<const Bits*>(params.zero_points)[offset / kFragmentSize];
      ForEachIndex([&](int i) { zeros[i] = Codes<kType>::At(bits, i); });
    }
  }
  ForEachIndex([&](int i) { visit(i, scales[i], zeros[i]); });
}

// A block takes one chunk of the tensor, which is one long row to it.
template <DataType kType, bool kQuantizes>
__global__ void __launch_bounds__(kThreads)
    QuantizationKernel(const __grid_constant__ Params params) {
  using Bits = typename Codes<kType>::Bits;
  const Share chunk(int64_t{blockIdx.x} * Share::Length(), params.wide.length);
  const auto for_each_fragment = [&](auto body) {
    ForEachIndex<kFragments>([&](int fragment) {
      const int first = fragment * kFragmentSize;
      const auto index = static_cast<uint32_t>(chunk.IndexOf(first));
      if (chunk.Has(first))
        body(fragment, index, static_cast<Bits*>(params.codes)[index / kFragmentSize]);
    });
  };

  if constexpr (kQuantizes) {
    const Share::Values values = chunk.Load(params.wide, 0);
    for_each_fragment([&](int fragment, uint32_t index, Bits& stored) {
      Bits bits = 0;
      WithScales<kType>(params, index, [&](int i, float scale, float zero) {
        const float quotient = values[fragment * kFragmentSize + i] / scale;
        bits |= Codes<kType>::Of(quotient, zero) << i * Codes<kType>::kBits;
      });
      stored = bits;
    });
  } else {
    std::array<Bits, kFragments> loaded = {};
    for_each_fragment(
        [&](int fragment, uint32_t, const Bits& stored) { loaded[fragment] = stored; });
    Share::Values values = {};
    for_each_fragment([&](int fragment, uint32_t index, const Bits&) {
      WithScales<kType>(params, index, [&](int i, float scale, float zero) {
        values[fragment * kFragmentSize + i] =
            (Codes<kType>::At(loaded[fragment], i) - zero) * scale;
      });
    });
    chunk.Store(params.wide, values);
  }
}

std::optional<Params> ParamsFor(const Quantization<float>& work) {
  const BroadcastRef<1>& wide = work.quantizes ? work.x : work.y;
  const BroadcastRef<1>& codes = work.quantizes ? work.y : work.x;
  const auto aligned = [](const void* data, int bytes) {
    return reinterpret_cast<uintptr_t>(data) % bytes == 0;
  };
  const auto in_fragments = [](int64_t size) { return size % kFragmentSize == 0; };
  const auto [outer_stride, block_stride, inner_stride] = work.scale.strides;
  const bool along_axis = work.inner_size == 1 && in_fragments(work.axis_size);
  const bool shares_scale = block_stride == 0 || (along_axis && in_fragments(work.block_size)) ||
                            (in_fragments(work.inner_size) && inner_stride == 0);
  const bool has_adjacent_scales =
      (in_fragments(work.inner_size) || (along_axis && work.block_size == 1)) &&
      aligned(work.zero_point.data, kFragmentSize);
  const bool fits = (IsHalf(wide.type) || wide.type == DataType::kFloat32) &&
                    (!work.zero_point.present() || work.zero_point.type == codes.type) &&
                    aligned(wide.data, 16) && aligned(codes.data, kFragmentSize) &&
                    in_fragments(work.volume) && work.volume > 0 &&
                    work.volume <= Extent::kSmallIndices && (shares_scale || has_adjacent_scales);
  if (!fits) return std::nullopt;
  return Params{
      .wide = {.data = wide.data, .type = wide.type, .length = work.volume},
      .scales = {.data = work.scale.data, .type = work.scale.type, .length = work.volume},
      .codes = codes.data,
      .zero_points = work.zero_point.data,
      .inner = Extent(work.inner_size),
      .axis = Extent(work.axis_size),
      .block = Extent(work.block_size),
      .scale_strides = {static_cast<uint32_t>(outer_stride), static_cast<uint32_t>(block_stride),
                        static_cast<uint32_t>(inner_stride)},
      .shares_scale = shares_scale};
}

using Kernel = void (*)(Params);

// Null for any other type.
template <DataType... kTypes>
Kernel KernelFor(const Quantization<float>& work) {
  Kernel kernel = nullptr;
  const auto consider = [&](DataType type, Kernel quantize, Kernel dequantize) {
    if ((work.quantizes ? work.y : work.x).type == type)
      kernel = work.quantizes ? quantize : dequantize;
  };
  (consider(kTypes, QuantizationKernel<kTypes, true>, QuantizationKernel<kTypes, false>), ...);
  return kernel;
}

}  // namespace

cudaError_t LaunchQuantization(const Quantization<float>& work, cudaStream_t stream) {
  using enum DataType;
  const Kernel kernel = KernelFor<kInt8, kUint8, kInt4, kFp8E4M3, kFp8E5M2, kFp4E2M1>(work);
  const std::optional<Params> params = ParamsFor(work);
  if (kernel == nullptr || !params) return ForEach(work, stream);
  const auto blocks = static_cast<unsigned>(CeilDiv(work.items(), kThreads * kFragments));
  kernel<<<blocks, dim3(1, kThreads), 0, stream>>>(*params);
  return cudaGetLastError();
}

}  // namespace kernelwire::cuda
