// A warp walks along its stretch of a row. In each step every member takes a fragment, the warp
// scans the fragments' sums, and each member adds its own elements to what came before.
//
// Where rows are too few to fill the device, a row has a group of warps, or is cut into parts with
// a group each. Warps then sum their stretches first, and scan them out of the cache. A part posts
// its total, and waits for those of all earlier parts. Unlike a decoupled look-back, that adds in
// the same order in every run.

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <type_traits>

#include "kernels/cuda/for_each.cuh"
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

// Where a part's total is posted. Each word has half of it and a flag, so it needs no fence.
struct alignas(16) Mailbox {
  static constexpr uint64_t kPosted = uint64_t{1} << 32;
  static constexpr unsigned kPollNanoseconds = 200;

  template <typename Sum>
  __device__ void Post(Sum total) {
    const auto bits = std::bit_cast<uint64_t>(total);
    asm volatile("st.volatile.global.v2.u64 [%0], {%1, %2};"
                 :
                 : "l"(this), "l"(kPosted | bits % kPosted), "l"(kPosted | bits >> 32)
                 : "memory");
  }

  // A block waits only for those of lower index. Like CUB's scans, this relies on blocks starting
  // in that order, which GPUs do although CUDA does not promise it.
  template <typename Sum>
  __device__ Sum Await() const {
    uint64_t low = 0;
    uint64_t high = 0;
    while (true) {
      asm volatile("ld.volatile.global.v2.u64 {%0, %1}, [%2];"
                   : "=l"(low), "=l"(high)
                   : "l"(this)
                   : "memory");
      if ((low & high & kPosted) != 0) return std::bit_cast<Sum>(high << 32 | low % kPosted);
      __nanosleep(kPollNanoseconds);
    }
  }

  std::array<uint64_t, kScanWordsPerPart> words;
};

struct EmptyMailboxes {
  int64_t items() const { return count; }
  __device__ static bool writes_float32() { return false; }
  __device__ void operator()(int64_t item) const { mailboxes[item] = {}; }

  Mailbox* mailboxes;
  int64_t count;
};

struct Params {
  RowGrid grid;
  RowView x;
  RowView y;
  RowView mailboxes;
  bool exclusive;
};

// Posts the total of the group's part, and returns that of the earlier parts.
template <typename Sum>
__device__ Sum ExchangeTotals(const RowTask& task, const RowView& view, Sum total) {
  auto* mailboxes = reinterpret_cast<Mailbox*>(task.From(view, 0).At<uint64_t>(0));
  if (task.leads()) mailboxes[blockIdx.y].Post(total);
  __syncwarp();
  // If all members polled from the start, they would slow the posts down.
  if (task.leads() && blockIdx.y > 0) mailboxes[blockIdx.y - 1].Await<Sum>();
  __syncthreads();
  Sum earlier = 0;
  for (unsigned part = RowGroup::rank(); part < blockIdx.y; part += RowGroup::size()) {
    earlier += mailboxes[part].Await<Sum>();
  }
  return RowGroup::Reduce(earlier, [](Sum u, Sum v) { return u + v; });
}

template <typename Sum>
__global__ void __launch_bounds__(RowGroup::kMaxThreads, 2)
    ScanKernel(const __grid_constant__ Params params) {
  const RowTask task(params.grid, 1);
  const int lanes = RowGroup::size_in_warp();
  const int step = lanes * kFragmentSize;
  const int all_steps = RowGroup::size() * kFragmentSize;
  const int stretch =
      (static_cast<int>(params.grid.part_length) + all_steps - 1) / all_steps * step;
  const int first = RowGroup::rank() / lanes * stretch + RowGroup::rank() % lanes * kFragmentSize;
  const Row in = task.Part(params.x);
  const Row out = task.Part(params.y);
  FollowEarlierKernels(params.y.type == kFloat32);

  const auto load_sums = [&](int index) {
    Fragment<Sum> values;
    WithInputType<Sum>(in.type, [&](auto type) {
      values = Codes<decltype(type)::value, Sum>::Load(in, index, task.length() - index);
    });
    ForEachIndex<kFragmentSize - 1>([&](int i) { values[i + 1] += values[i]; });
    return values;
  };

  // Groups without a row go along, for the barriers.
  Sum carry = 0;
  if (lanes < RowGroup::size() || gridDim.y > 1) {
    Sum own = 0;
#pragma unroll 1
    for (int index = first; index < first + stretch; index += step) own += load_sums(index).back();
    const auto [before, total] = RowGroup::ScanWarps(RowGroup::ScanInWarp(own).total);
    carry = gridDim.y > 1 ? ExchangeTotals(task, params.mailboxes, total) + before : before;
  }
#pragma unroll 1
  for (int index = first; index < first + stretch; index += step) {
    const Fragment<Sum> values = load_sums(index);
    const auto [before, total] = RowGroup::ScanInWarp(values.back());
    const Sum start = carry + before;
    carry += total;
    Fragment<Sum> sums;
    ForEachIndex([&](int i) {
      sums[i] = start + (!params.exclusive ? values[i] : i > 0 ? values[i - 1] : Sum{0});
    });
    WithOutputType<Sum>(out.type, [&](auto type) {
      Codes<decltype(type)::value, Sum>::Store(out, index, task.length() - index, sums);
    });
  }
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
  const std::optional<RowSpace> space = RowSpace::Of({&args.x, &args.y, &args.scratch});
  if (!space) return cudaErrorInvalidValue;
  const int64_t parts = args.scratch.present() ? args.scratch.dim(-1) / kScanWordsPerPart : 1;
  Params params = {.grid = RowGrid(*space, parts),
                   .x = space->View(args.x),
                   .y = space->View(args.y),
                   .mailboxes = space->View(args.scratch),
                   .exclusive = args.exclusive};
  const dim3 block = BlockFor(*space, params.x, params.grid, parts);
  if (args.reverse) {
    params.x = Reversed(params.x, space->length());
    params.y = Reversed(params.y, space->length());
  }
  const GridShape shape = {.blocks = dim3(CeilDiv(space->rows(), block.x * block.z), parts),
                           .threads = block};
  if (parts > 1) {
    const EmptyMailboxes empty = {static_cast<Mailbox*>(args.scratch.data), space->rows() * parts};
    if (const cudaError_t error = ForEach(empty, site); error != cudaSuccess) return error;
    site.dependent = true;
  }
  return IsFloat(args.x.type) ? LaunchOverlapped<ScanKernel<double>>(shape, site, params)
                              : LaunchOverlapped<ScanKernel<uint64_t>>(shape, site, params);
}

}  // namespace kernelwire::cuda
