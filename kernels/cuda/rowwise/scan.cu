// A group of threads walks along its row. In each step every member takes a fragment, the group
// scans the fragments' sums, and each member adds its own elements to what came before. Where rows
// are too few to fill the device they are cut into parts, and a first launch sums each part.

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <type_traits>

#include "kernels/cuda/overlapped_launch.cuh"
#include "kernels/cuda/rowwise/row_task.cuh"
#include "kernels/cuda/rowwise/scan.h"

namespace kernelwire::cuda {
namespace {

using enum DataType;

// A fragment of one type as it lies in memory. Sum is double, or uint64_t, which wraps around.
template <DataType kType, typename Sum>
struct Codes {
  static constexpr int kBytes = BitsOf(kType) / 8;
  using Code = std::conditional_t<kBytes <= 2, std::conditional_t<kBytes == 1, uint8_t, uint16_t>,
                                  std::conditional_t<kBytes == 4, uint32_t, uint64_t>>;
  using Vector = Words<kFragmentSize * kBytes>;

  __device__ static bool IsVector(const Code* first, const Row& row, int count) {
    return count >= kFragmentSize && row.stride == 1 &&
           reinterpret_cast<uintptr_t>(first) % alignof(Vector) == 0;
  }

  // Only `count` elements from `index` on exist. The others read as 0.
  __device__ static Fragment<Sum> Load(const Row& row, int index, int count) {
    const Code* first = row.At<Code>(index * row.stride);
    Fragment<Sum> values;
    if (IsVector(first, row, count)) {
      const Vector vector = *reinterpret_cast<const Vector*>(first);
      ForEachIndex([&](int i) {
        uint64_t code = vector.words[i * kBytes / 4] >> i * kBytes % 4 * 8;
        if constexpr (kBytes == 8) code |= uint64_t{vector.words[2 * i + 1]} << 32;
        values[i] = Widen(static_cast<Code>(code));
      });
    } else {
      Fragment<Code> codes;
      ForEachIndex([&](int i) { codes[i] = i < count ? first[i * row.stride] : 0; });
      ForEachIndex([&](int i) { values[i] = Widen(codes[i]); });
    }
    return values;
  }

  __device__ static void Store(const Row& row, int index, int count, const Fragment<Sum>& values) {
    Code* first = row.At<Code>(index * row.stride);
    Fragment<Code> codes;
    ForEachIndex([&](int i) { codes[i] = Narrow(values[i]); });
    if (IsVector(first, row, count)) return std::bit_cast<Vector>(codes).WriteTo(first);
    ForEachIndex([&](int i) {
      if (i < count) first[i * row.stride] = codes[i];
    });
  }

  __device__ static Sum Widen(Code code) {
    if constexpr (IsFloat(kType)) {
      float number;
      Packed<kType, 1>::Unpack(code, [&](int, float value) { number = value; });
      return number;
    } else {
      return Decode<int64_t>(kType, code);
    }
  }

  __device__ static Code Narrow(Sum sum) {
    if constexpr (IsHalf(kType)) {
      // Rounding to odd first leaves the second rounding the result of a single one.
      const float truncated = __double2float_rz(sum);
      const float odd = __uint_as_float(__float_as_uint(truncated) | (truncated != sum));
      return Packed<kType, 1>::Pack([&](int) { return odd; });
    } else if constexpr (kType == kFloat32) {
      return __float_as_uint(static_cast<float>(sum));
    } else {
      return static_cast<Code>(sum);
    }
  }
};

template <typename Sum, typename Body>
__device__ void WithInputType(DataType type, Body body) {
  if constexpr (std::is_floating_point_v<Sum>)
    return WithFloatRowType(type, body);
  else
    return WithType<kInt64, kInt32, kBool>(type, body);
}

template <typename Sum, typename Body>
__device__ void WithOutputType(DataType type, Body body) {
  if constexpr (std::is_floating_point_v<Sum>)
    return WithFloatRowType(type, body);
  else
    return WithType<kInt64, kInt32>(type, body);
}

struct Params {
  RowGrid grid;
  RowView x;
  RowView y;  // Without it, the kernel writes the totals.
  RowView totals;
  bool exclusive;
};

template <typename Sum>
__global__ void __launch_bounds__(RowGroup::kMaxThreads, 2)
    ScanKernel(const __grid_constant__ Params params) {
  const RowTask task(params.grid, 1);
  FollowEarlierKernels(params.y.type == kFloat32);
  const Row in = task.Part(params.x);
  const Row out = task.Part(params.y);
  Sum* totals = task.From(params.totals, 0).At<Sum>(0);
  const auto plus = [](Sum u, Sum v) { return u + v; };
  const bool only_sums = !params.y.present();

  Sum carry = 0;
  if (!only_sums && blockIdx.y > 0) {
    for (unsigned part = RowGroup::rank(); part < blockIdx.y; part += RowGroup::size())
      carry += totals[part];
    carry = RowGroup::Reduce(carry, plus);
  }
  // Groups without a row go along, for the barriers.
#pragma unroll 1
  for (int at = 0; at < params.grid.part_length; at += RowGroup::size() * kFragmentSize) {
    const int index = at + RowGroup::rank() * kFragmentSize;
    const int count = task.length() - index;
    Fragment<Sum> values;
    WithInputType<Sum>(in.type, [&](auto type) {
      values = Codes<decltype(type)::value, Sum>::Load(in, index, count);
    });
    ForEachIndex<kFragmentSize - 1>([&](int i) { values[i + 1] += values[i]; });
    if (only_sums) {
      carry += values.back();
      continue;
    }
    const auto [before, total] = RowGroup::Scan(values.back());
    const Sum start = carry + before;
    carry += total;
    Fragment<Sum> sums;
    ForEachIndex([&](int i) {
      sums[i] = start + (!params.exclusive ? values[i] : i > 0 ? values[i - 1] : Sum{0});
    });
    WithOutputType<Sum>(out.type, [&](auto type) {
      Codes<decltype(type)::value, Sum>::Store(out, index, count, sums);
    });
  }
  if (!only_sums) return;
  carry = RowGroup::Reduce(carry, plus);
  if (task.leads()) totals[blockIdx.y] = carry;
}

RowView Reversed(RowView view, int64_t length) {
  view.data = static_cast<char*>(view.data) + (length - 1) * view.stride * (BitsOf(view.type) / 8);
  view.stride = -view.stride;
  return view;
}

dim3 BlockFor(const RowSpace& space, const RowView& x, const RowGrid& grid, int64_t parts) {
  constexpr unsigned kThreads = RowGroup::kMaxThreadsAcross;
  constexpr int64_t kEnoughThreads = 1 << 17;
  const int64_t fragments = grid.part_length / kFragmentSize;
  const int64_t useful = CeilDiv(kEnoughThreads, space.rows() * parts);
  if (LiesSideBySide(space, x)) {
    const unsigned least_across = PowerOfTwoFor(space.dim(0), kWarpSize);
    const unsigned members = PowerOfTwoFor(std::min(fragments, useful), kThreads / least_across);
    return {kThreads / members, members};
  }
  // A warp needs no barrier, and reads whole cache lines.
  const int64_t least = std::max<int64_t>(kWarpSize, kThreads / space.rows());
  const unsigned members =
      PowerOfTwoFor(std::min(fragments, std::max(useful, least)), RowGroup::kMaxThreads);
  if (members == 1) return {kThreads};
  return {1, members, std::clamp(kThreads / members, 1U, 64U)};
}

}  // namespace

bool SuitsScan(DataType x, DataType y, int rank, int64_t rows, int64_t length) {
  const auto is_index = [](DataType type) { return type == kInt32 || type == kInt64; };
  const bool has_types =
      (IsFloatRowType(x) && IsFloatRowType(y)) || ((is_index(x) || x == kBool) && is_index(y));
  return has_types && rank <= RowView::kRank + 1 && rows < Extent::kSmallIndices &&
         length <= RowGrid::kMaxPartLength;
}

cudaError_t LaunchScan(const ScanArgs& args, LaunchSite site) {
  const std::optional<RowSpace> space = RowSpace::Of({&args.x, &args.y, &args.totals});
  if (!space) return cudaErrorInvalidValue;
  const int64_t parts = args.totals.present() ? args.totals.dim(-1) : 1;
  Params params = {.grid = RowGrid(*space, parts),
                   .x = space->View(args.x),
                   .y = space->View(args.y),
                   .totals = space->View(args.totals),
                   .exclusive = args.exclusive};
  const dim3 block = BlockFor(*space, params.x, params.grid, parts);
  if (args.reverse) {
    params.x = Reversed(params.x, space->length());
    params.y = Reversed(params.y, space->length());
  }
  const GridShape shape = {.blocks = dim3(CeilDiv(space->rows(), block.x * block.z), parts),
                           .threads = block};
  const auto launch = [&](const Params& step, LaunchSite at) {
    return IsFloat(args.x.type) ? LaunchOverlapped<ScanKernel<double>>(shape, at, step)
                                : LaunchOverlapped<ScanKernel<uint64_t>>(shape, at, step);
  };
  if (parts == 1) return launch(params, site);
  Params summing = params;
  summing.y = {};
  const cudaError_t error = launch(summing, site);
  return error != cudaSuccess ? error : launch(params, {site.stream, /*dependent=*/true});
}

}  // namespace kernelwire::cuda
