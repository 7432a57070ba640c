#pragma once

// How kernels divide rows of float32, float16 or bfloat16 among threads. A RowGroup takes a row a
// chunk at a time, and each member holds its share of the chunk in registers, as float32. All loads
// of a chunk are in flight together, and the type is looked at once for all of them.

#include <cuda_runtime.h>

#include <array>
#include <cstdint>

#include "kernels/cuda/rowwise/packed.cuh"
#include "kernels/cuda/rowwise/row_group.cuh"

namespace kernelwire::cuda {

// One operand's row.
struct Row {
  template <typename Code>
  __device__ Code* At(int64_t index) const {
    return static_cast<Code*>(data) + offset + index;
  }

  void* data = nullptr;
  DataType type = DataType::kUnset;
  int64_t offset = 0;
  int64_t stride = 1;
};

// What one load or store moves.
enum class Access : uint8_t {
  kElement,  // Rows may have any stride.
  kVector,   // Adjacent elements. Rows are contiguous, aligned and whole vectors.
  // The same between the first and the last aligned address of a row that is only contiguous. The
  // elements before and after go to the first members of the first chunk, one of each to a member.
  kInnerVector,
  kSerial,  // An element of a contiguous row whose group is one thread.
  kAcross,  // An element of each of several rows that lie side by side.
};

// One thread's share of a chunk: kMoves loads or stores of kWidth elements.
//
// With a kPlainType the rows are plain: every operand has that type, one stride leads from row to
// row, and a group has one chunk. Finding that out would take most of a thread's instructions.
template <Access kHow, int kWidth, int kMoves, DataType kPlainType = DataType::kUnset>
class Chunk {
 public:
  static constexpr Access kAccess = kHow;
  static constexpr bool kIsPlain = kPlainType != DataType::kUnset;
  // The thread's element i is in its row number i % kRows.
  static constexpr int kRows = kAccess == Access::kAcross ? kWidth : 1;
  // How much of a row one member takes.
  static constexpr int kShare = kMoves * kWidth / kRows;
  static constexpr int kEdges = kAccess == Access::kInnerVector ? 2 : 0;
  static constexpr int kCount = kMoves * kWidth + kEdges;
  using Values = std::array<float, kCount>;

  __device__ static int Length() { return Members() * kShare; }

  // The one that starts at element `begin` of rows that have `length` elements, and lie as `x`
  // does.
  __device__ Chunk(const Row& x, int begin, int length)
      : first_(begin + RowGroup::rank() * kAlong), left_(length - first_) {
    if constexpr (kEdges > 0) {
      const auto base = reinterpret_cast<uintptr_t>(x.data) / (IsHalf(x.type) ? 2 : 4);
      const int head = min(static_cast<int>(-(base + x.offset) % kWidth), length);
      const int tail = (length - head) % kWidth;
      first_ += head;
      left_ -= head + tail;
      const int rank = begin == 0 ? RowGroup::rank() : kWidth;
      edges_ = {rank < head ? rank : kAbsent, rank < tail ? length - tail + rank : kAbsent};
    }
  }

  __device__ bool Has(int i) const {
    return i < kInner ? i / kWidth * Step() < left_ : edges_[i - kInner] != kAbsent;
  }
  __device__ int IndexOf(int i) const {
    return i < kInner ? first_ + i / kWidth * Step() + i % kAlong : edges_[i - kInner];
  }

  // In each row, the lowest index of an element i for which matches(i), or INT32_MAX.
  template <typename Matches>
  __device__ std::array<int, kRows> FindFirst(Matches matches) const {
    std::array<int, kRows> indices;
    ForEachIndex<kRows>([&](int row) {
      unsigned place = kInner;
      ForEachIndex<kShare>([&](int back) {
        if (const int i = kInner - kRows + row - back * kRows; matches(i)) place = i;
      });
      indices[row] = place < kInner ? first_ + place / kWidth * Step() + place % kAlong : kAbsent;
    });
    ForEachEdge([&](int edge) {
      if (matches(kInner + edge)) indices[0] = min(indices[0], edges_[edge]);
    });
    return indices;
  }

  // `padding` stands for the elements past the end. Every type must hold it exactly.
  __device__ Values Load(const Row& row, float padding) const {
    Values values;
    Read(row, padding, [&](int i, float value) { values[i] = value; });
    return values;
  }

  // Calls visit(i, element) for each element.
  template <typename Visit>
  __device__ void Read(const Row& row, float padding, Visit visit) const {
    WithTypeOf(row, [&](auto type) {
      using Move = Packed<decltype(type)::value, kWidth>;
      using Edge = Packed<decltype(type)::value, 1>;
      using Code = typename Move::Code;
      const auto pad = [&](int) { return padding; };
      std::array<typename Move::Bits, kMoves> moves;
      std::array<Code, 2> edges;
      if (kWidth == 1 && Has(kCount - 1)) {  // Checks would cost more than the loads.
        ForEachMove<Code>(row, [&](int move, const Code* from) { moves[move] = Move::Read(from); });
      } else {
        const auto padded = __float_as_uint(padding) == 0 ? typename Move::Bits{} : Move::Pack(pad);
        ForEachMove<Code>(row, [&](int move, const Code* from) {
          moves[move] = padded;
          if (Has(move * kWidth)) moves[move] = Move::Read(from);
        });
      }
      ForEachEdge([&](int edge) {
        edges[edge] = Has(kInner + edge) ? *row.At<Code>(edges_[edge]) : Edge::Pack(pad);
      });
      ForEachIndex<kMoves>([&](int move) {
        Move::Unpack(moves[move], [&](int i, float value) { visit(move * kWidth + i, value); });
      });
      ForEachEdge([&](int edge) {
        Edge::Unpack(edges[edge], [&](int, float value) { visit(kInner + edge, value); });
      });
    });
  }

  // The same for a contiguous row whose aligned addresses may be elsewhere than x's.
  template <typename Visit>
  __device__ void ReadUnaligned(const Row& row, Visit visit) const {
    WithTypeOf(row, [&](auto type) {
      using Element = Packed<decltype(type)::value, 1>;
      using Code = typename Element::Code;
      ForEachIndex<kCount>([&](int i) {
        const Code* vector = row.At<Code>(IndexOf(i < kInner ? i - i % kWidth : i));
        const Code code = Has(i) ? vector[i < kInner ? i % kWidth : 0] : 0;
        Element::Unpack(code, [&](int, float value) { visit(i, value); });
      });
    });
  }

  // Starts to bring the first move's elements into the L2 cache.
  __device__ void Prefetch(const Row& row) const {
    const int64_t bytes = (row.offset + first_ * Stride(row)) * (IsHalf(row.type) ? 2 : 4);
    if (Has(0))
      asm volatile("prefetch.global.L2 [%0];" : : "l"(static_cast<char*>(row.data) + bytes));
  }

  __device__ void Store(const Row& row, const Values& values) const {
    WithTypeOf(row, [&](auto type) {
      using Move = Packed<decltype(type)::value, kWidth>;
      using Edge = Packed<decltype(type)::value, 1>;
      using Code = typename Move::Code;
      ForEachMove<Code>(row, [&](int move, Code* to) {
        if (Has(move * kWidth)) Move::Write(to, [&](int i) { return values[move * kWidth + i]; });
      });
      ForEachEdge([&](int edge) {
        if (!Has(kInner + edge)) return;
        Edge::Write(row.At<Code>(edges_[edge]), [&](int) { return values[kInner + edge]; });
      });
    });
  }

 private:
  static constexpr int kInner = kMoves * kWidth;
  static constexpr int kAlong = kWidth / kRows;  // A move's elements in one row.
  static constexpr int kAbsent = INT32_MAX;

  template <typename Body>
  __device__ static void WithTypeOf(const Row& row, Body body) {
    if constexpr (kIsPlain) {
      WithType<kPlainType>(row.type, body);
    } else {
      WithFloatRowType(row.type, body);
    }
  }

  __device__ static int Members() { return kAccess == Access::kSerial ? 1 : RowGroup::size(); }
  __device__ static int Step() { return Members() * kAlong; }
  __device__ static int64_t Stride(const Row& row) {
    return kAccess == Access::kElement || kAccess == Access::kAcross ? row.stride : 1;
  }

  // Calls body(move, its address), also for those past the end.
  template <typename Code, typename Body>
  __device__ void ForEachMove(const Row& row, Body body) const {
    Code* code = row.At<Code>(first_ * Stride(row));
    ForEachIndex<kMoves>([&](int move) {
      body(move, code);
      code += Step() * Stride(row);
    });
  }

  template <typename Body>
  __device__ static void ForEachEdge(Body body) {
    if constexpr (kEdges > 0) ForEachIndex<kEdges>(body);
  }

  int first_;
  int left_;  // How many elements from first_ on the moves may take.
  std::array<int, 2> edges_ = {kAbsent, kAbsent};
};

}  // namespace kernelwire::cuda
