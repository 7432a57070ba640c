// A block takes heads of one token, and adjacent lanes share a head. Each holds two vectors that
// RoPE pairs up. Its angles and its slot are two loads away, which it starts before the previous
// kernel has ended.

#include <bit>

#include "kernels/cuda/grid.h"
#include "kernels/cuda/hopper/launch.cuh"
#include "kernels/cuda/indexing/hopper/rope_append.h"
#include "kernels/cuda/matmul/hopper/row_norm.cuh"

namespace kernelwire::cuda::hopper {
namespace {

constexpr int kThreads = 128;
constexpr int64_t kNowhere = -1;
static_assert(RopeAppend::kThreadElements == 2 * kVectorElements);

template <typename Element>
CUTE_DEVICE Element* At(const RopeAppend::Heads& heads, int64_t token, int head, int column) {
  return static_cast<Element*>(heads.data) + token * heads.token_stride + head * heads.head_stride +
         column;
}

// A thread's part of a head.
struct Part {
  CUTE_DEVICE Part(const RopeAppend& args, int head, int lanes)
      : lanes(lanes), pair((static_cast<int>(threadIdx.x) & (lanes - 1)) * kVectorElements) {
    exists = head < args.heads && 2 * pair < args.head_dim;
    rotates = head < args.rotation.heads && pair < args.rotation.pairs;
    const bool is_split = rotates && !args.rotation.interleaved;
    columns[0] = is_split ? pair : 2 * pair;
    columns[1] = columns[0] + (is_split ? args.rotation.pairs : kVectorElements);
  }

  CUTE_DEVICE void Load(const RopeAppend::Heads& from, int64_t token, int head,
                        uint4 (&codes)[2]) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      codes[i] = *reinterpret_cast<const uint4*>(At<uint16_t>(from, token, head, columns[i]));
    }
  }

  CUTE_DEVICE void Store(const RopeAppend::Heads& to, int64_t token, int head,
                         const uint4 (&codes)[2]) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      *reinterpret_cast<uint4*>(At<uint16_t>(to, token, head, columns[i])) = codes[i];
    }
  }

  int lanes;  // That share the head. It is a power of two, so some may have no part.
  int pair;   // The first.
  bool exists;
  bool rotates;
  int columns[2];
};

CUTE_DEVICE int PositionOf(const RopeAppend::Rotation& rotation, uint32_t token) {
  const RopeAppend::Indices& positions = rotation.positions;
  return positions.data != nullptr ? positions.data[token * positions.stride]
                                   : token % static_cast<uint32_t>(rotation.table_rows);
}

// Those of a thread's pairs. A bad position leaves them zeros.
template <DataType kType>
struct Angles {
  CUTE_DEVICE Angles(const RopeAppend::Rotation& rotation, const Part& part, int position) {
    if (!part.rotates) return;
    if (!rotation.faults.Check(IndexKind::kPosition, position, 0, rotation.table_rows - 1)) return;
    const auto load = [&](const RopeAppend::Heads& table, float (&to)[kVectorElements]) {
      if (rotation.has_float32_tables) {
        const auto* from =
            reinterpret_cast<const float4*>(At<float>(table, position, 0, part.pair));
        const float4 halves[] = {from[0], from[1]};
        memcpy(to, halves, sizeof to);
      } else {
        const FloatVector<kType> from(
            *reinterpret_cast<const uint4*>(At<uint16_t>(table, position, 0, part.pair)));
        memcpy(to, from.elements, sizeof to);
      }
    };
    load(rotation.cos, cos);
    load(rotation.sin, sin);
  }

  CUTE_DEVICE void Rotate(bool interleaved, float (&low)[kVectorElements],
                          float (&high)[kVectorElements]) const {
    const auto rotate = [&](int pair, float& a, float& b) {
      const float rotated_a = a * cos[pair] - b * sin[pair];
      b = b * cos[pair] + a * sin[pair];
      a = rotated_a;
    };
    if (interleaved) {
#pragma unroll
      for (int i = 0; i < kVectorElements / 2; ++i) {
        rotate(i, low[2 * i], low[2 * i + 1]);
        rotate(i + kVectorElements / 2, high[2 * i], high[2 * i + 1]);
      }
    } else {
#pragma unroll
      for (int i = 0; i < kVectorElements; ++i) rotate(i, low[i], high[i]);
    }
  }

  float cos[kVectorElements] = {};
  float sin[kVectorElements] = {};
};

// Every lane of the head must call it, also those past the head's end.
template <DataType kType>
CUTE_DEVICE void Normalize(const RopeAppend& args, const Part& part, int head,
                           FloatVector<kType> (&vectors)[2]) {
  const RopeAppend::Rotation& rotation = args.rotation;
  const bool has_scale = part.exists && rotation.norm_scale.data != nullptr;
  uint4 scale[2];
  if (has_scale) part.Load(rotation.norm_scale, blockIdx.x, head, scale);
  float sum = 0;
#pragma unroll
  for (const FloatVector<kType>& vector : vectors) {
#pragma unroll
    for (const float element : vector.elements) sum += element * element;
  }
  const uint32_t mask = ~0U >> (kWarpSize - part.lanes) << (threadIdx.x % kWarpSize & -part.lanes);
  for (int distance = part.lanes / 2; distance > 0; distance /= 2) {
    sum += __shfl_xor_sync(mask, sum, distance);
  }
  const float factor = Rsqrt(Quotient(sum, static_cast<float>(args.head_dim)) + rotation.epsilon);
#pragma unroll
  for (int v = 0; v < 2; ++v) {
#pragma unroll
    for (float& element : vectors[v].elements) element *= factor;
    if (!has_scale) continue;
    const FloatVector<kType> factors(scale[v]);
#pragma unroll
    for (int i = 0; i < kVectorElements; ++i) vectors[v].elements[i] *= factors.elements[i];
  }
}

// Where the block's token goes in a cache. Each stage only starts a load, and the next one uses it.
class Slot {
 public:
  CUTE_DEVICE Slot(const RopeAppend::Append& append, bool is_wanted)
      : append_(append), is_wanted_(is_wanted) {
    if (!is_wanted_) return;
    outer_ = blockIdx.x / append.sequence_tokens;
    row_ = append.starts.data[outer_ * append.starts.stride];
  }

  CUTE_DEVICE void FindPage() {
    is_wanted_ = is_wanted_ && append_.faults.Check(IndexKind::kPosition, row_, 0,
                                                    append_.capacity - append_.sequence_tokens);
    if (!is_wanted_) return;
    row_ += static_cast<int>(blockIdx.x) - outer_ * append_.sequence_tokens;
    const RopeAppend::Indices& table = append_.page_table;
    if (table.data == nullptr) return;
    const int page = row_ / append_.page_size;
    row_ -= page * append_.page_size;
    outer_ = table.data[outer_ * table.stride + page * append_.page_stride];
  }

  // In elements. It is kNowhere if it is not wanted, or after a bad index.
  CUTE_DEVICE int64_t Offset() const {
    if (!is_wanted_ || !append_.faults.Check(IndexKind::kPage, outer_, 0, append_.pages - 1)) {
      return kNowhere;
    }
    return outer_ * append_.outer_stride + row_ * append_.cache.token_stride;
  }

 private:
  const RopeAppend::Append& append_;
  bool is_wanted_;
  int outer_ = 0;  // The sequence, and then its page if it has pages.
  int row_ = 0;
};

// It saturates.
CUTE_DEVICE uint2 RoundToFp8(DataType type, const float (&elements)[kVectorElements]) {
  const auto pair = [&](int i) {
    uint16_t bytes;
    if (type == DataType::kFp8E4M3) {
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;"
          : "=h"(bytes)
          : "f"(elements[i + 1]), "f"(elements[i]));
    } else {
      asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;"
          : "=h"(bytes)
          : "f"(elements[i + 1]), "f"(elements[i]));
    }
    return uint32_t{bytes};
  };
  return {pair(0) | pair(2) << 16, pair(4) | pair(6) << 16};
}

template <DataType kType>
CUTE_DEVICE void Append(const RopeAppend::Append& append, int64_t slot, const Part& part, int head,
                        const uint4 (&codes)[2]) {
#pragma unroll
  for (int v = 0; v < 2; ++v) {
    if (append.cache_type == kType) {
      uint16_t* to = At<uint16_t>(append.cache, 0, head, part.columns[v]) + slot;
      *reinterpret_cast<uint4*>(to) = codes[v];
      continue;
    }
    FloatVector<kType> vector(codes[v]);
    if (append.scales != nullptr) {
      const float scale = append.scales[head * append.scale_stride];
#pragma unroll
      for (float& element : vector.elements) element /= scale;
    }
    uint8_t* to = At<uint8_t>(append.cache, 0, head, part.columns[v]) + slot;
    *reinterpret_cast<uint2*>(to) = RoundToFp8(append.cache_type, vector.elements);
  }
}

template <DataType kType>
__global__ void __launch_bounds__(kThreads)
    RotateAndAppend(const __grid_constant__ RopeAppend args, const int lanes) {
  AdmitNextKernel();
  if (!args.tables_are_constant) AwaitEarlierKernels();
  const RopeAppend::Rotation& rotation = args.rotation;
  const int64_t token = blockIdx.x;
  const int head = (blockIdx.y * kThreads + threadIdx.x) >> (__ffs(lanes) - 1);
  const Part part(args, head, lanes);
  const auto takes = [&](const RopeAppend::Append& append) {
    return part.exists && head >= append.first_head && head < append.first_head + append.heads;
  };

  const int position = part.rotates ? PositionOf(rotation, blockIdx.x) : 0;
  Slot slots[] = {{args.appends[0], takes(args.appends[0])},
                  {args.appends[1], takes(args.appends[1])}};
  const Angles<kType> angles(rotation, part, position);
  for (Slot& slot : slots) slot.FindPage();
  AwaitEarlierKernels();

  uint4 codes[2] = {};
  const bool is_of_x = head < rotation.heads;
  if (part.exists) {
    const RopeAppend::Append& append = args.appends[takes(args.appends[1])];
    part.Load(is_of_x ? rotation.x : append.values, token,
              is_of_x ? head : head - append.first_head, codes);
  }
  if (is_of_x) {
    FloatVector<kType> vectors[] = {FloatVector<kType>(codes[0]), FloatVector<kType>(codes[1])};
    if (rotation.normalizes) Normalize(args, part, head, vectors);
    if (part.rotates) angles.Rotate(rotation.interleaved, vectors[0].elements, vectors[1].elements);
    codes[0] = vectors[0].Round();
    codes[1] = vectors[1].Round();
    if (part.exists) part.Store(rotation.y, token, head, codes);
  }
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const RopeAppend::Append& append = args.appends[i];
    if (const int64_t offset = slots[i].Offset(); offset != kNowhere) {
      Append<kType>(append, offset, part, head - append.first_head, codes);
    }
  }
}

}  // namespace

cudaError_t LaunchRopeAppend(const RopeAppend& args, const Launch& launch) {
  const auto lanes =
      static_cast<int>(std::bit_ceil<unsigned>(args.head_dim / RopeAppend::kThreadElements));
  const Grid grid{.blocks = dim3(static_cast<unsigned>(args.tokens),
                                 static_cast<unsigned>(CeilDiv(args.heads * lanes, kThreads))),
                  .threads = kThreads};
  return args.type == DataType::kFloat16
             ? LaunchKernel<RotateAndAppend<DataType::kFloat16>>(grid, launch, args, lanes)
             : LaunchKernel<RotateAndAppend<DataType::kBFloat16>>(grid, launch, args, lanes);
}

}  // namespace kernelwire::cuda::hopper
