#pragma once

// How the kernels of float_rows.cu divide rows among threads. A group of threads takes a row a
// chunk at a time, and each holds its share of the chunk in registers, as float32. All loads of a
// chunk are in flight together, and the type is looked at once for all of them.

#include <cuda_runtime.h>

#include <array>
#include <bit>
#include <cstdint>
#include <type_traits>

#include "kernels/common/fragment.h"
#include "kernels/cuda/grid.h"

namespace kernelwire::cuda {

inline constexpr int kMaxRowThreads = 512;

// The threads of a block that differ only in threadIdx.y share a row. Neighbouring threads take
// neighbouring rows if those are what lies side by side in memory, and otherwise blockDim.x is 1.
// A block is whole warps, and its sizes are powers of two.
struct RowGroup {
  __device__ static int rank() { return static_cast<int>(threadIdx.y); }
  __device__ static int size() { return static_cast<int>(blockDim.y); }
  __device__ static int64_t row() {
    return (int64_t{blockIdx.x} * blockDim.z + threadIdx.z) * blockDim.x + threadIdx.x;
  }

  // As ThreadGroup's, except that the whole block must call it.
  template <typename T, typename Merge>
  __device__ static T Reduce(T value, Merge merge) {
    const unsigned span = blockDim.x * blockDim.y;
#pragma unroll 1
    for (unsigned distance = blockDim.x; distance < min(span, kWarpSize); distance *= 2) {
      auto words = std::bit_cast<std::array<uint32_t, sizeof(T) / sizeof(uint32_t)>>(value);
      for (uint32_t& word : words) word = __shfl_xor_sync(~0U, word, distance);
      value = merge(value, std::bit_cast<T>(words));
    }
    const unsigned step = max(blockDim.x, kWarpSize);
    if (span <= step) return value;

    __shared__ T by_thread[kMaxRowThreads];
    T* of_span = by_thread + threadIdx.z * span;
    const unsigned own = threadIdx.y * blockDim.x + threadIdx.x;
    of_span[own] = value;
    __syncthreads();
    value = of_span[own & (step - 1)];
#pragma unroll 4
    for (unsigned i = (own & (step - 1)) + step; i < span; i += step)
      value = merge(value, of_span[i]);
    __syncthreads();  // The next reduction overwrites it.
    return value;
  }
};

// One thread's share of a chunk: kCount elements, which it moves kWidth adjacent ones at a time.
// That is 1 for any stride, or a fragment for rows that are contiguous, aligned, whole fragments.
// Rows are float32, float16 or bfloat16.
template <int kWidth, int kCount>
class Chunk {
 public:
  using Values = std::array<float, kCount>;

  __device__ static int Length() { return RowGroup::size() * kCount; }

  // The one that starts at element `begin` of rows that have `length` elements.
  __device__ Chunk(int64_t begin, int64_t length)
      : first_(begin + RowGroup::rank() * kWidth),
        left_(static_cast<int>(max(min(length - first_, int64_t{INT32_MAX}), int64_t{0}))) {}

  __device__ bool Has(int i) const { return i / kWidth * Step() < left_; }
  __device__ int64_t IndexOf(int i) const { return first_ + i / kWidth * Step() + i % kWidth; }

  // `padding` stands for the elements past the end. Every type must hold it exactly.
  __device__ Values Load(const StridedSpan& row, float padding) const {
    Values values;
    Read(row, padding, [&](int i, float value) { values[i] = value; });
    return values;
  }

  // Calls visit(i, element) for each element.
  template <typename Visit>
  __device__ void Read(const StridedSpan& row, float padding, Visit visit) const {
    WithType(row.type, [&](auto type) {
      using Format = Packed<decltype(type)::value>;
      std::array<typename Format::Bits, kMoves> moves;
      const typename Format::Bits padded = Format::Pack([&](int) { return padding; });
      using Address = const typename Format::Bits*;
      if (kWidth == 1 && Has(kCount - 1)) {  // Checks would cost more than the loads.
        ForEachMove<Format>(row, [&](int move, Address from) { moves[move] = *from; });
      } else {
        ForEachMove<Format>(row, [&](int move, Address from) {
          moves[move] = padded;
          if (Has(move * kWidth)) moves[move] = *from;
        });
      }
      ForEachIndex<kMoves>([&](int move) {
        Format::Unpack(moves[move], [&](int i, float value) { visit(move * kWidth + i, value); });
      });
    });
  }

  __device__ void Store(const StridedSpan& row, const Values& values) const {
    WithType(row.type, [&](auto type) {
      using Format = Packed<decltype(type)::value>;
      ForEachMove<Format>(row, [&](int move, typename Format::Bits* to) {
        if (Has(move * kWidth))
          Format::Write(to, Format::Pack([&](int i) { return values[move * kWidth + i]; }));
      });
    });
  }

 private:
  static constexpr int kMoves = kCount / kWidth;

  // kWidth elements as they lie in memory.
  template <DataType kType>
  struct Packed {
    using Code = std::conditional_t<IsHalf(kType), uint16_t, uint32_t>;
    using Bits = std::conditional_t<kWidth == 1, Code, fragment_internal::Vector<sizeof(Code)>>;

    template <typename ValueAt>
    __device__ static Bits Pack(ValueAt value) {
      Bits bits;
      if constexpr (kWidth == 1 && IsHalf(kType)) {
        bits = static_cast<Code>(EncodePair<kType>(value(0), 0));
      } else if constexpr (kWidth == 1) {
        bits = __float_as_uint(value(0));
      } else if constexpr (IsHalf(kType)) {
        ForEachIndex<kWidth / 2>(
            [&](int i) { bits.words[i] = EncodePair<kType>(value(2 * i), value(2 * i + 1)); });
      } else {
        ForEachIndex<kWidth>([&](int i) { bits.words[i] = __float_as_uint(value(i)); });
      }
      return bits;
    }

    // The compiler would split a plain assignment of a vector into words.
    __device__ static void Write(Bits* to, const Bits& bits) {
      if constexpr (kWidth == 1) {
        *to = bits;
      } else {
#ifdef __CUDA_ARCH__  // Clang, which lints this file, has no __stwb.
        ForEachIndex<sizeof(Bits) / sizeof(uint4)>([&](int i) {
          const uint32_t* words = &bits.words[4 * i];
          __stwb(reinterpret_cast<uint4*>(to) + i, uint4{words[0], words[1], words[2], words[3]});
        });
#endif
      }
    }

    template <typename Visit>
    __device__ static void Unpack(const Bits& bits, Visit visit) {
      const auto unpack_word = [&](int word_index, uint32_t word) {
        if constexpr (IsHalf(kType)) {
          float low;
          float high;
          DecodePair<kType>(word, low, high);
          visit(2 * word_index, low);
          if constexpr (kWidth > 1) visit(2 * word_index + 1, high);
        } else {
          visit(word_index, __uint_as_float(word));
        }
      };
      if constexpr (kWidth == 1) {
        unpack_word(0, bits);
      } else {
        ForEachIndex<sizeof(Bits) / 4>([&](int i) { unpack_word(i, bits.words[i]); });
      }
    }
  };

  __device__ static int Step() { return RowGroup::size() * kWidth; }

  template <typename Body>
  __device__ static void WithType(DataType type, Body body) {
    using enum DataType;
    if (type == kBFloat16) return body(std::integral_constant<DataType, kBFloat16>());
    if (type == kFloat16) return body(std::integral_constant<DataType, kFloat16>());
    body(std::integral_constant<DataType, kFloat32>());
  }

  // Calls body(move, its address), also for those past the end.
  template <typename Format, typename Body>
  __device__ void ForEachMove(const StridedSpan& row, Body body) const {
    const int64_t stride = kWidth == 1 ? row.stride : 1;
    auto* code = static_cast<typename Format::Code*>(row.data) + row.offset + first_ * stride;
    ForEachIndex<kMoves>([&](int move) {
      body(move, reinterpret_cast<typename Format::Bits*>(code));
      code += Step() * stride;
    });
  }

  int64_t first_;
  int left_;  // The row's elements from first_ on.
};

}  // namespace kernelwire::cuda
