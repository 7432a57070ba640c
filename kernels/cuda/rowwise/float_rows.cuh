#pragma once

// The skeleton of the row ops on float32, float16 and bfloat16, with vector accesses along any
// axis. An op is written once, for any kind of Chunk:
//
//   RowView x;
//   static constexpr int kRowsAcross;    // How many rows a thread takes if they lie side by side.
//   static constexpr bool kNeedsWholeRow;  // Its parts then belong to the blocks of one cluster.
//   static constexpr bool kHasPlainKernels;  // For each type: see Chunk.
//   Layouts layouts() const;
//   bool writes_rows() const;  // With kNeedsWholeRow: whether its y has x's dimensions.
//   bool writes_float32() const;  // For FollowEarlierKernels.
//   template <typename Share> void Run(const RowTask&) const;

#include <algorithm>
#include <array>
#include <cstdint>
#include <initializer_list>
#include <optional>

#include "kernels/common/scalar_math.h"
#include "kernels/cuda/overlapped_launch.cuh"
#include "kernels/cuda/rowwise/row_task.cuh"
#include "kernels/cuda/rowwise/staged_rows.cuh"

namespace kernelwire::cuda {

struct Plus {
  __device__ float operator()(float u, float v) const { return u + v; }
};

struct Larger {
  __device__ float operator()(float u, float v) const { return Max(u, v); }
};

// Something for each of a thread's rows.
template <typename Share, typename T = float>
using PerRow = std::array<T, Share::kRows>;

template <typename Share, typename T>
__device__ PerRow<Share, T> ForEachRow(T value) {
  PerRow<Share, T> values;
  ForEachIndex<Share::kRows>([&](int row) { values[row] = value; });
  return values;
}

// Makes a merge of single values one of PerRows.
template <typename Merge>
__device__ auto RowByRow(Merge merge) {
  return [=]<typename T, size_t kRows>(std::array<T, kRows> u, const std::array<T, kRows>& v) {
    ForEachIndex<kRows>([&](int row) { u[row] = merge(u[row], v[row]); });
    return u;
  };
}

// Merges term(i) for the elements of each row, in at least four chains that need not wait for each
// other.
template <typename Share, typename Term, typename Merge>
__device__ PerRow<Share> MergeTerms(Term term, Merge merge) {
  constexpr int kChains = std::max(Share::kRows, 4);
  std::array<float, kChains> chains;
  ForEachIndex<Share::kCount>([&](int i) {
    chains[i % kChains] = i < kChains ? term(i) : merge(chains[i % kChains], term(i));
  });
  if constexpr (Share::kRows == 1) {
    return {merge(merge(chains[0], chains[1]), merge(chains[2], chains[3]))};
  } else {
    return chains;
  }
}

// Writes an element of any type.
__device__ __forceinline__ void StoreResult(const Row& row, int64_t offset, float value) {
  if (!IsFloatRowType(row.type)) {
    return StoreAnyElement(row.data, row.type, row.offset + offset, value, Overflow::kAsCast);
  }
  WithFloatRowType(row.type, [&](auto type) {
    using Element = Packed<decltype(type)::value, 1>;
    Element::Write(row.At<typename Element::Code>(offset), [&](int) { return value; });
  });
}

// The accesses that all of an op's operands allow, besides those to single elements.
struct Layouts {
  bool vectors = false;
  bool inner_vectors = false;
  bool across = false;
  bool one_type = false;
};

// For an op that reads or writes whole rows of these two alone.
inline Layouts LayoutsOf(const RowView& x, const RowView& y, int rows_across) {
  return {.vectors = x.HasVectors(kFragmentSize) && y.HasVectors(kFragmentSize),
          .inner_vectors = x.IsAlignedLike(y, kFragmentSize),
          .across = x.HasVectorsAcross(rows_across) && y.HasVectorsAcross(rows_across),
          .one_type = x.type == y.type};
}

// Nothing, unless the op computes in float32 and the first `whole` operands have types for a Chunk.
inline std::optional<RowSpace> FloatRowSpace(DataType number, int whole,
                                             std::initializer_list<const TensorRef*> operands) {
  const bool fits = std::all_of(operands.begin(), operands.begin() + whole, [](const TensorRef* t) {
    return !t->present() || IsFloatRowType(t->type);
  });
  const bool is_short = (*operands.begin())->dim(-1) <= RowGrid::kMaxPartLength;
  return fits && is_short && number == DataType::kFloat32 ? RowSpace::Of(operands) : std::nullopt;
}

namespace float_rows_internal {

// Several such blocks share a processor, so one can load while another waits for its cluster.
inline constexpr int64_t kThreadsInCluster = 256;

template <typename Share, typename Op>
__global__ void __maxnreg__((kRegisters<Share, Op>))
    FloatRowsKernel(const __grid_constant__ Op op, const __grid_constant__ RowGrid grid) {
  const RowTask task(grid, Share::kRows, Share::kIsPlain);
  FollowEarlierKernels(op.writes_float32());
  op.template Run<Share>(task);
}

// The smallest group of neighbouring threads that has as many members.
inline unsigned MembersFor(int64_t needed) {
  return needed > kWarpSize ? RoundUp(needed, kWarpSize) : PowerOfTwoFor(needed, kWarpSize);
}

// An op that holds nothing needs only enough members to fill the device. Each of the `groups` has
// `shares` to read.
template <typename Share>
int64_t MembersThatFill(int64_t groups, int64_t shares, bool is_alone) {
  constexpr int64_t kEnoughThreads = 1 << 17;  // About as many as run at once.
  constexpr int64_t kLeastMembers = 8;         // They read a cache line together.
  constexpr int64_t kMostSharesEach = 8;
  const int64_t filling = std::max<int64_t>(kEnoughThreads / groups, 1);
  // Single elements keep too few bytes in flight, and gain from more threads than that.
  if (Share::kAccess == Access::kElement) return is_alone ? shares : filling;
  const int64_t one_wave = std::bit_floor<uint64_t>(filling);
  if (!is_alone) return one_wave;
  // Long threads would leave a last wave mostly idle. Two shares each halve the time for set-up.
  return std::max(one_wave * kMostSharesEach >= shares ? one_wave : shares / 2, kLeastMembers);
}

// `least_across` neighbouring groups take neighbouring rows, or more if the groups are small.
template <typename Share, typename Op>
cudaError_t LaunchAs(const Op& op, const RowSpace& space, int64_t parts, unsigned least_across,
                     LaunchSite site) {
  constexpr auto kKernel = FloatRowsKernel<Share, Op>;
  constexpr unsigned kLeastThreads = 128;
  constexpr int64_t kFewBlocks = 128;

  const int64_t groups = space.rows() / Share::kRows;
  const int64_t least_blocks = CeilDiv(groups, least_across);
  const bool is_alone = least_across == 1;
  const bool has_large_blocks = is_alone && (Op::kNeedsWholeRow || groups * parts <= kFewBlocks);
  int64_t most_members =
      has_large_blocks ? RowGroup::kMaxThreads : RowGroup::kMaxThreadsAcross / least_across;
  unsigned cluster_blocks = 1;
  if constexpr (Share::kIsPlain) {
    if (space.length() > most_members * Share::kShare) {  // A cluster holds it.
      parts = cluster_blocks = PowerOfTwoFor(
          CeilDiv(space.length(), kThreadsInCluster * Share::kShare), kMaxClusterBlocks);
    }
  } else if (Op::kNeedsWholeRow && HasHopperCode<kKernel>()) {  // Few long rows fill the device so.
    const int64_t most = std::bit_floor<uint64_t>(
        std::clamp<int64_t>((is_alone ? 1 : 2) * kFewBlocks / least_blocks, 1, kMaxClusterBlocks));
    parts = cluster_blocks =
        PowerOfTwoFor(CeilDiv(space.length(), most_members * Share::kShare), most);
  } else if constexpr (!Op::kNeedsWholeRow) {
    const int64_t shares = CeilDiv(space.length(), parts * Share::kShare);
    most_members =
        PowerOfTwoFor(MembersThatFill<Share>(groups * parts, shares, is_alone), most_members);
  }
  const RowGrid grid(space, parts);
  // The fewest members that take the part in the fewest chunks.
  const int64_t shares = CeilDiv(std::min(grid.part_length, grid.length), Share::kShare);
  const int64_t needed = CeilDiv(shares, std::max<int64_t>(CeilDiv(shares, most_members), 1));
  const unsigned members = is_alone ? MembersFor(needed) : PowerOfTwoFor(needed, most_members);
  const unsigned block_groups = std::max(kLeastThreads / members, least_across);
  // blockDim.z is at most 64, and groups of one member need no order.
  const bool uses_x = least_across > 1 || members == 1;
  const dim3 block =
      uses_x ? dim3(block_groups, members) : dim3(1, members, std::min(block_groups, 64U));
  const GridShape shape = {.blocks = dim3(CeilDiv(groups, block.x * block.z), parts),
                           .threads = block,
                           .cluster_blocks = cluster_blocks};
  return LaunchOverlapped<kKernel>(shape, site, op, grid);
}

// Nothing, if neither a block nor a cluster can hold a row as vectors.
template <DataType kType, typename Op>
std::optional<cudaError_t> LaunchPlain(const Op& op, const RowSpace& space, bool small_shares,
                                       LaunchSite site) {
  using enum Access;
  constexpr int kWidth = IsHalf(kType) ? kFragmentSize : kFragmentSize / 2;
  constexpr int kMediumShare = 3 * kFragmentSize;  // Many widths are three times a power of two.
  using Small = Chunk<kVector, kWidth, kFragmentSize / kWidth, kType>;
  using Medium = Chunk<kVector, kWidth, kMediumShare / kWidth, kType>;
  using Large = Chunk<kVector, kWidth, kLargeShare / kWidth, kType>;

  const int64_t length = space.length();
  int64_t most_members = Op::kNeedsWholeRow ? RowGroup::kMaxThreads : RowGroup::kMaxThreadsAcross;
  if (Op::kNeedsWholeRow && HasHopperCode<FloatRowsKernel<Large, Op>>()) {
    most_members = kThreadsInCluster * kMaxClusterBlocks;
  }
  const int share = small_shares ? kFragmentSize : kLargeShare;
  if (length % kWidth != 0 || length > most_members * share) return std::nullopt;
  if (small_shares) return LaunchAs<Small>(op, space, 1, 1, site);

  const auto room = [&](int64_t each) { return each * MembersFor(CeilDiv(length, each)); };
  const bool is_medium = length <= int64_t{RowGroup::kMaxThreadsAcross} * kMediumShare &&
                         room(kMediumShare) < room(kLargeShare);
  return is_medium ? LaunchAs<Medium>(op, space, 1, 1, site)
                   : LaunchAs<Large>(op, space, 1, 1, site);
}

}  // namespace float_rows_internal

// Each row is cut into `parts` parts, which is 1 if the op needs whole rows.
template <typename Op>
cudaError_t LaunchFloatRowOp(const Op& op, const RowSpace& space, int64_t parts, LaunchSite site) {
  using enum Access;
  using float_rows_internal::LaunchAs;
  using float_rows_internal::LaunchPlain;
  constexpr int kWidth = kFragmentSize;
  constexpr int64_t kFewElements = 1 << 20;
  constexpr int64_t kEnoughBlocks = 256;

  if (space.rows() == 0) return cudaSuccess;
  const Layouts layouts = op.layouts();
  const int64_t length = CeilDiv(space.length(), parts);
  if (LiesSideBySide(space, op.x)) {
    // Neighbouring groups read a cache line together, or a sector where the rows are few.
    const int line = IsHalf(op.x.type) ? 64 : 32;
    const int64_t all_parts = Op::kNeedsWholeRow ? kMaxClusterBlocks : parts;
    const int64_t across =
        PowerOfTwoFor(space.dim(0), std::bit_floor<uint64_t>(std::clamp<int64_t>(
                                        space.rows() * all_parts / kEnoughBlocks, line / 4, line)));
    if constexpr (constexpr int kRows = Op::kRowsAcross; kRows > 1) {
      if (layouts.across && space.dim(0) % kRows == 0) {
        return LaunchAs<Chunk<kAcross, kRows, kLargeShare / kRows>>(
            op, space, parts, std::max<unsigned>(across / kRows, 2), site);
      }
    }
    return LaunchAs<Chunk<kElement, 1, kLargeShare / 2>>(
        op, space, parts, std::min<unsigned>(across, kWarpSize), site);
  }

  // Little work ends soonest on many threads. A short row keeps neighbouring threads together.
  const bool small_shares =
      length < 2 * kLargeShare ||
      (space.rows() * space.length() <= kFewElements && length <= RowGroup::kMaxThreads * kWidth);
  if constexpr (Op::kNeedsWholeRow) {
    if (length > RowGroup::kMaxThreads * kLargeShare && layouts.inner_vectors) {
      const std::optional<cudaError_t> error =
          layouts.vectors && length % kWidth == 0
              ? LaunchLongRows<Chunk<kVector, kWidth, kLargeShare / kWidth>>(op, space, site)
              : LaunchLongRows<Chunk<kInnerVector, kWidth, kLargeShare / kWidth>>(op, space, site);
      if (error) return *error;
    }
  }
  if constexpr (Op::kHasPlainKernels) {
    if (layouts.vectors && layouts.one_type && parts == 1 && space.dim(0) == space.rows()) {
      using enum DataType;
      const auto launch = op.x.type == kBFloat16  ? LaunchPlain<kBFloat16, Op>
                          : op.x.type == kFloat16 ? LaunchPlain<kFloat16, Op>
                                                  : LaunchPlain<kFloat32, Op>;
      if (const std::optional<cudaError_t> error = launch(op, space, small_shares, site))
        return *error;
    }
  }
  if (layouts.vectors && space.length() % kWidth == 0) {
    if (!small_shares && op.x.type == DataType::kFloat32) {  // Neighbours share each sector.
      return LaunchAs<Chunk<kVector, kWidth / 2, 2 * kLargeShare / kWidth>>(op, space, parts, 1,
                                                                            site);
    }
    return small_shares
               ? LaunchAs<Chunk<kVector, kWidth, 1>>(op, space, parts, 1, site)
               : LaunchAs<Chunk<kVector, kWidth, kLargeShare / kWidth>>(op, space, parts, 1, site);
  }
  if (layouts.inner_vectors && parts == 1 && space.rows() * length > kFewElements) {
    if (const auto error = LaunchShortRows(op, space, site)) return *error;
  }
  if (small_shares) return LaunchAs<Chunk<kElement, 1, kWidth>>(op, space, parts, 1, site);
  // The edges of a row need a member for each element of a vector.
  if (layouts.inner_vectors && length > kLargeShare * kWidth / 2) {
    return LaunchAs<Chunk<kInnerVector, kWidth, kLargeShare / kWidth>>(op, space, parts, 1, site);
  }
  // Single elements take a register each while they are in flight, so a thread gets fewer.
  return LaunchAs<Chunk<kElement, 1, kLargeShare / 2>>(op, space, parts, 1, site);
}

}  // namespace kernelwire::cuda
