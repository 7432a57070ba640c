// Quantize and dequantize between float32, float16 or bfloat16 and codes of 4 or 8 bits, when the
// elements of each fragment have one scale, or eight adjacent ones.

#include <array>
#include <cstdint>
#include <optional>
#include <type_traits>

#include "kernels/common/indexing/extent.h"
#include "kernels/common/scalar_math.h"
#include "kernels/cuda/elementwise/divisor.cuh"
#include "kernels/cuda/elementwise/quantize.h"
#include "kernels/cuda/for_each.h"
#include "kernels/cuda/overlapped_launch.cuh"
#include "kernels/cuda/rowwise/chunks.cuh"

namespace kernelwire::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kFragments = 4;  // Of a thread.
using Share = Chunk<Access::kVector, kFragmentSize, kFragments>;

// The codes of a fragment, as they lie in memory.
template <DataType kType>
struct Codes {
  static constexpr int kBits = BitsOf(kType);
  using Bits = std::conditional_t<kBits == 8, uint64_t, uint32_t>;

  __device__ static float At(Bits bits, int i) {
#if __CUDA_ARCH__ >= 900
    if constexpr (kType == DataType::kFp8E4M3) {
      uint32_t halves;
      asm("cvt.rn.f16x2.e4m3x2 %0, %1;"
          : "=r"(halves)
          : "h"(static_cast<uint16_t>(bits >> i / 2 * 16)));
      std::array<float, 2> pair;
      DecodePair<DataType::kFloat16>(halves, pair[0], pair[1]);
      return pair[i % 2];
    }
#endif
    return Decode<float>(kType, bits >> i * kBits & ((1U << kBits) - 1));
  }

  // As Quantization::Quantize and a saturating store.
  __device__ static Bits Of(const Fragment<float>& quotients, const Fragment<float>& zeros) {
    Bits bits = 0;
    ForEachIndex<kFragmentSize / 2>([&](int pair) {
      const int i = 2 * pair;
      bits |= Bits{OfPair({quotients[i], quotients[i + 1]}, {zeros[i], zeros[i + 1]})} << i * kBits;
    });
    return bits;
  }

 private:
  // Adding +0 would lose the sign of -0.
  __device__ static float Shifted(float quotient, float zero) {
    return quotient + (zero == 0 ? -0.0F : zero);
  }

  __device__ static uint32_t OfPair(float2 quotients, float2 zeros) {
#if __CUDA_ARCH__ >= 900
    if constexpr (kType == DataType::kFp8E4M3) {
      uint16_t pair;
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;"
          : "=h"(pair)
          : "f"(Shifted(quotients.y, zeros.y)), "f"(Shifted(quotients.x, zeros.x)));
      return pair;
    }
#endif
    return OfOne(quotients.x, zeros.x) | OfOne(quotients.y, zeros.y) << kBits;
  }

  __device__ static uint32_t OfOne(float quotient, float zero) {
    if constexpr (IsFloat(kType)) {
      return EncodeSaturated(kType, Shifted(quotient, zero));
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

  Row wide;
  int64_t volume;
  StridedSpan scales;
  void* codes;
  const void* zero_points;  // Optional. Of the codes' type.
  Extent inner;
  Extent axis;
  Extent block;
  std::array<uint32_t, 3> scale_strides;
  bool shares_scale;  // Whether a fragment has only one.
};

// The scale of each of a thread's fragments, if they share one. They are widened only when used, so
// that they load while the elements do.
class SharedScales {
 public:
  // The fragments start at index_of(fragment).
  template <typename IndexOf>
  __device__ SharedScales(const Params& params, IndexOf index_of) : type_(params.scales.type) {
    if (!params.shares_scale) return;
    const auto load = [&](auto code_at) {
      const auto last = static_cast<uint32_t>(params.volume - 1);
      ForEachIndex<kFragments>(
          [&](int i) { codes_[i] = code_at(params.ScaleOffset(min(index_of(i), last))); });
    };
    if (IsHalf(type_)) {
      load([&](uint32_t at) { return static_cast<const uint16_t*>(params.scales.data)[at]; });
    } else if (type_ == DataType::kFloat32) {
      load([&](uint32_t at) { return static_cast<const uint32_t*>(params.scales.data)[at]; });
    } else {
      load([&](uint32_t at) { return __float_as_uint(params.scales.Load<float>(at)); });
    }
  }

  __device__ float operator[](int fragment) const {
    float scale;
    WithFloatRowType(type_, [&](auto type) {
      Packed<decltype(type)::value, 1>::Unpack(codes_[fragment], [&](int, float x) { scale = x; });
    });
    return scale;
  }

 private:
  DataType type_;
  std::array<uint32_t, kFragments> codes_ = {};
};

// Calls visit(scales, zero points) for the fragment that starts at `index`.
template <DataType kType, typename Visit>
__device__ void WithScales(const Params& params, uint32_t index, float shared_scale, Visit visit) {
  using Bits = typename Codes<kType>::Bits;
  Fragment<float> zeros;
  if (params.shares_scale) {
    const float zero =
        params.zero_points == nullptr
            ? 0
            : LoadElement<float>(params.zero_points, kType, params.ScaleOffset(index));
    ForEachIndex([&](int i) { zeros[i] = zero; });
    return visit(shared_scale, zeros);
  }
  const uint32_t offset = params.ScaleOffset(index);
  const Fragment<float> scales = params.scales.LoadFragment<float>(offset);
  const Bits codes = params.zero_points == nullptr
                         ? 0
                         : static_cast<const Bits*>(params.zero_points)[offset / kFragmentSize];
  ForEachIndex([&](int i) { zeros[i] = Codes<kType>::At(codes, i); });
  visit(scales, zeros);
}

__device__ float ScaleAt(float shared_scale, int /*i*/) { return shared_scale; }
__device__ float ScaleAt(const Fragment<float>& scales, int i) { return scales[i]; }

template <typename Scales>
__device__ Fragment<float> Quotients(Fragment<float> values, const Scales& scales) {
  if constexpr (std::is_same_v<Scales, float>) {
    if (ScaleDivisor::IsExactFor(scales)) {
      const ScaleDivisor divisor(scales);
      ForEachIndex([&](int i) { values[i] = values[i] / divisor; });
      return values;
    }
  }
  ForEachIndex([&](int i) { values[i] /= ScaleAt(scales, i); });
  return values;
}

// A block takes one chunk of the tensor, which is one long row to it.
template <DataType kType, bool kQuantizes>
__global__ void __launch_bounds__(kThreads, 7)
    QuantizationKernel(const __grid_constant__ Params params) {
  using Bits = typename Codes<kType>::Bits;
  FollowEarlierKernels(!kQuantizes && params.wide.type == DataType::kFloat32);
  const uint32_t begin = blockIdx.x * Share::Length();
  const Row wide = {.data = params.wide.data, .type = params.wide.type, .offset = begin};
  const Share chunk(wide, 0,
                    static_cast<int>(min(params.volume - begin, int64_t{Share::Length()})));
  const auto index_of = [&](int fragment) -> uint32_t {
    return begin + chunk.IndexOf(fragment * kFragmentSize);
  };
  const SharedScales scales(params, index_of);
  const auto for_each_fragment = [&](auto body) {
    ForEachIndex<kFragments>([&](int fragment) {
      const uint32_t index = index_of(fragment);
      if (chunk.Has(fragment * kFragmentSize))
        body(fragment, index, static_cast<Bits*>(params.codes)[index / kFragmentSize]);
    });
  };

  if constexpr (kQuantizes) {
    const Share::Values values = chunk.Load(wide, 0);
    for_each_fragment([&](int fragment, uint32_t index, Bits& stored) {
      Fragment<float> own;
      ForEachIndex([&](int i) { own[i] = values[fragment * kFragmentSize + i]; });
      WithScales<kType>(params, index, scales[fragment], [&](const auto& by, const auto& zeros) {
        stored = Codes<kType>::Of(Quotients(own, by), zeros);
      });
    });
  } else {
    std::array<Bits, kFragments> loaded = {};
    for_each_fragment(
        [&](int fragment, uint32_t, const Bits& stored) { loaded[fragment] = stored; });
    Share::Values values = {};
    for_each_fragment([&](int fragment, uint32_t index, const Bits&) {
      WithScales<kType>(params, index, scales[fragment], [&](const auto& by, const auto& zeros) {
        ForEachIndex([&](int i) {
          values[fragment * kFragmentSize + i] =
              (Codes<kType>::At(loaded[fragment], i) - zeros[i]) * ScaleAt(by, i);
        });
      });
    });
    chunk.Store(wide, values);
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
      .wide = {.data = wide.data, .type = wide.type},
      .volume = work.volume,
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

using Launcher = cudaError_t (*)(const GridShape&, LaunchSite, const Params&);

// Null for any other type.
template <DataType... kTypes>
Launcher LauncherFor(const Quantization<float>& work) {
  Launcher launcher = nullptr;
  const auto consider = [&](DataType type, Launcher quantize, Launcher dequantize) {
    if ((work.quantizes ? work.y : work.x).type == type)
      launcher = work.quantizes ? quantize : dequantize;
  };
  (consider(kTypes, LaunchOverlapped<QuantizationKernel<kTypes, true>, Params>,
            LaunchOverlapped<QuantizationKernel<kTypes, false>, Params>),
   ...);
  return launcher;
}

}  // namespace

cudaError_t LaunchQuantization(const Quantization<float>& work, LaunchSite site) {
  using enum DataType;
  const Launcher launch = LauncherFor<kInt8, kUint8, kInt4, kFp8E4M3, kFp8E5M2, kFp4E2M1>(work);
  const std::optional<Params> params = ParamsFor(work);
  if (launch == nullptr || !params) return ForEach(work, site);
  const auto blocks = static_cast<unsigned>(CeilDiv(work.items(), kThreads * kFragments));
  return launch({blocks, dim3(1, kThreads)}, site, *params);
}

}  // namespace kernelwire::cuda
