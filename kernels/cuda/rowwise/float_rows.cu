// The row ops on float32, float16 and bfloat16, with coalesced accesses along any axis. A row that
// is one chunk (see chunks.cuh) is read once.

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <type_traits>

#include "kernels/cuda/rowwise/chunks.cuh"
#include "kernels/cuda/rowwise/rowwise.h"

namespace kernelwire::cuda {
namespace {

constexpr int kLargeShare = 4 * kFragmentSize;
constexpr float kLowest = Bottom<float>();

struct Plus {
  __device__ float operator()(float u, float v) const { return u + v; }
};

struct Larger {
  __device__ float operator()(float u, float v) const { return Max(u, v); }
};

// Merges term(i) for each i below kCount, in four chains that need not wait for each other.
template <int kCount, typename Term, typename Merge>
__device__ float MergeTerms(Term term, Merge merge) {
  std::array<float, 4> chains;
  ForEachIndex<kCount>(
      [&](int i) { chains[i % 4] = i < 4 ? term(i) : merge(chains[i % 4], term(i)); });
  return merge(merge(chains[0], chains[1]), merge(chains[2], chains[3]));
}

// A group's row, or its part of it. A group past the last row gets an empty one, since it still has
// to reach the barriers.
struct Task {
  __device__ Task(const TensorRef& x, int64_t rows, int64_t part_length)
      : exists(RowGroup::row() < rows), row(exists ? RowGroup::row() : 0), in(RowOf(x, row)) {
    begin = blockIdx.y * part_length;
    end = exists ? min(begin + part_length, in.length) : 0;
  }

  __device__ bool leads() const { return exists && RowGroup::rank() == 0; }

  template <typename Share, typename Visit>
  __device__ void ForEachChunk(Visit visit) const {
#pragma unroll 1
    for (int64_t at = begin; at < end; at += Share::Length()) visit(Share(at, end));
  }

  bool exists;
  int64_t row;
  StridedSpan in;
  int64_t begin;
  int64_t end;
};

template <typename Share, int kCount>
__device__ void Run(const NormRows& op, const Task& task) {
  const auto count = static_cast<float>(task.in.length);
  const bool is_held = task.in.length <= Share::Length();
  std::array<float, kCount> values = {};
  float center = 0;
  float factor = 0;
  // The variance takes a pass of its own: E[x^2] - E[x]^2 cancels when the mean is large.
#pragma unroll 1
  for (int power = op.centered ? 1 : 2; power <= 2; ++power) {
    float sum = 0;
    task.ForEachChunk<Share>([&](const Share& chunk) {
      if (!is_held || power == 1 || !op.centered) values = chunk.Load(task.in, 0);
      const auto square = [&](int i) {
        return chunk.Has(i) ? (values[i] - center) * (values[i] - center) : 0;
      };
      sum += power == 1 ? MergeTerms<kCount>([&](int i) { return values[i]; }, Plus())
                        : MergeTerms<kCount>(square, Plus());
    });
    const float mean = RowGroup::Reduce(sum, Plus()) / count;
    if (power == 1) center = mean;
    factor = Rsqrt(mean + static_cast<float>(op.epsilon));
  }

  task.ForEachChunk<Share>([&](const Share& chunk) {
    if (!is_held) values = chunk.Load(task.in, 0);
    ForEachIndex<kCount>([&](int i) { values[i] = (values[i] - center) * factor; });
    if (op.scale.present())
      chunk.Read(RowOf(op.scale, task.row), 0, [&](int i, float scale) { values[i] *= scale; });
    if (op.bias.present())
      chunk.Read(RowOf(op.bias, task.row), 0, [&](int i, float bias) { values[i] += bias; });
    chunk.Store(RowOf(op.y, task.row), values);
  });
  if (!task.leads()) return;
  if (op.mean.present()) RowOf(op.mean, task.row).Store(0, center);
  if (op.inv_std.present()) RowOf(op.inv_std, task.row).Store(0, factor);
}

// Online softmax: each thread's sum is relative to the largest element that it has seen.
template <typename Share, int kCount>
__device__ void Run(const SoftmaxRows& op, const Task& task) {
  const auto shift_for = [](float largest) { return largest == kLowest ? 0 : largest; };
  std::array<float, kCount> values = {};
  const auto exponentiate = [&](float shift) {
    ForEachIndex<kCount>([&](int i) { values[i] = QuickExp(values[i] - shift); });
  };
  float own_largest = kLowest;
  float sum = 0;
  task.ForEachChunk<Share>([&](const Share& chunk) {
    values = chunk.Load(task.in, kLowest);
    const auto value = [&](int i) { return values[i]; };
    const float before = own_largest;
    own_largest = Max(before, MergeTerms<kCount>(value, Larger()));
    exponentiate(shift_for(own_largest));
    sum = sum * QuickExp(before - shift_for(own_largest)) + MergeTerms<kCount>(value, Plus());
  });
  const float largest = RowGroup::Reduce(own_largest, Larger());
  const float rescale = QuickExp(own_largest - shift_for(largest));
  const float total = RowGroup::Reduce(sum * rescale, Plus());

  const bool is_held = task.in.length <= Share::Length();
  const float factor = largest == kLowest ? 0 : (is_held ? rescale : 1) / total;
  task.ForEachChunk<Share>([&](const Share& chunk) {
    if (!is_held) {
      values = chunk.Load(task.in, kLowest);
      exponentiate(shift_for(largest));
    }
    ForEachIndex<kCount>([&](int i) { values[i] *= factor; });
    chunk.Store(RowOf(op.y, task.row), values);
  });
}

template <typename Share, int kCount>
__device__ void Run(const ReduceRows& op, const Task& task) {
  const auto with_merge = [&](auto body) {
    using enum ReduceRows::Mode;
    if (op.mode == kSum) return body(Plus());
    if (op.mode == kMax) return body(Larger());
    if (op.mode == kMin) return body([](float u, float v) { return Min(u, v); });
    return body([](float u, float v) { return u * v; });
  };
  float result = op.Identity<float>();
  task.ForEachChunk<Share>([&](const Share& chunk) {
    const std::array<float, kCount> values = chunk.Load(task.in, op.Identity<float>());
    result = with_merge([&](auto merge) {
      return merge(result, MergeTerms<kCount>([&](int i) { return values[i]; }, merge));
    });
  });
  result = with_merge([&](auto merge) { return RowGroup::Reduce(result, merge); });
  if (task.leads())
    RowOf(op.y, task.row).Store(blockIdx.y, result / static_cast<float>(op.divisor));
}

template <typename Share, int kCount>
__device__ void Run(const ArgmaxRows& op, const Task& task) {
  using Best = Candidate<float>;
  Best best = Best::None();
  task.ForEachChunk<Share>([&](const Share& chunk) {
    const std::array<float, kCount> values = chunk.Load(task.in, kLowest);
    const float largest = MergeTerms<kCount>([&](int i) { return values[i]; }, Larger());
    // Padding comes last, so it wins no tie.
    best = Best::Better(best, {largest, chunk.IndexOf(PlaceOf(largest, values))});
  });
  best = RowGroup::Reduce(best, [](Best u, Best v) { return Best::Better(u, v); });
  const int64_t index = task.begin < task.end ? best.index : 0;
  if (task.leads()) RowOf(op.indices, task.row).Store(blockIdx.y, index);
}

// An op that writes rows holds a share while it moves another. With fewer registers it would spill.
template <int kCount, typename Op>
constexpr int kRegisters =
    kCount == kLargeShare && (std::is_same_v<Op, NormRows> || std::is_same_v<Op, SoftmaxRows>) ? 80
                                                                                               : 64;

template <int kWidth, int kCount, typename Op>
__global__ void __maxnreg__((kRegisters<kCount, Op>))
    FloatRowsKernel(const __grid_constant__ Op op, int64_t rows, int64_t part_length) {
  Run<Chunk<kWidth, kCount>, kCount>(op, Task(op.x, rows, part_length));
}

// The same rows in as few dimensions as the strides allow, since each further one costs a division.
TensorRef MergeRowAxes(const TensorRef& tensor) {
  if (!tensor.present()) return tensor;
  TensorRef merged = {.data = tensor.data, .type = tensor.type};
  for (int axis = 0; axis < tensor.rank; ++axis) {
    const bool counts_rows = axis < tensor.rank - 1;
    if (counts_rows && tensor.dims[axis] == 1) continue;
    const bool continues = counts_rows && merged.rank > 0 &&
                           merged.stride(-1) == tensor.strides[axis] * tensor.dims[axis];
    if (!continues) merged.dims[merged.rank++] = 1;
    merged.dims[merged.rank - 1] *= tensor.dims[axis];
    merged.strides[merged.rank - 1] = tensor.strides[axis];
  }
  return merged;
}

bool HasVectorRows(const TensorRef& tensor) {
  constexpr int kAlignment = 16;
  const int64_t elements = kAlignment * 8 / BitsOf(tensor.type);
  for (int axis = 0; axis < tensor.rank - 1; ++axis) {
    if (tensor.strides[axis] % elements != 0) return false;
  }
  return tensor.stride(-1) == 1 && tensor.dim(-1) % kFragmentSize == 0 &&
         reinterpret_cast<uintptr_t>(tensor.data) % kAlignment == 0;
}

unsigned PowerOfTwoFor(int64_t count, int64_t most) {
  return std::bit_ceil(static_cast<unsigned>(std::clamp<int64_t>(count, 1, most)));
}

// `operands` are those of `op` that have whole rows. Each row is reduced in `parts` parts.
template <typename Op>
cudaError_t Launch(Op& op, std::initializer_list<TensorRef*> operands, int64_t parts,
                   cudaStream_t stream) {
  constexpr int64_t kFewElements = 1 << 20;
  constexpr int64_t kEnoughBlocks = 256;
  constexpr unsigned kMinThreads = 128;

  const int64_t rows = RowCount(op.x);
  if (rows == 0) return cudaSuccess;
  bool vectors = true;
  for (TensorRef* operand : operands) {
    *operand = MergeRowAxes(*operand);
    vectors &= !operand->present() || HasVectorRows(*operand);
  }
  const int64_t length = RoundUp(CeilDiv(op.x.dim(-1), parts), kFragmentSize);
  const bool side_by_side =
      op.x.rank > 1 && std::max<int64_t>(op.x.stride(-2), 1) < op.x.stride(-1);
  // Of 16-bit rows, 16 fill a sector and 64 a cache line.
  const int64_t most_across = std::clamp<int64_t>(rows * parts / kEnoughBlocks, 16, 64);
  const unsigned across = side_by_side ? PowerOfTwoFor(op.x.dim(-2), most_across) : 1;
  const int64_t most_members = kMaxRowThreads / across;
  // Little work ends soonest on many threads. A short row keeps neighbouring threads together.
  const bool small_shares =
      length < kLargeShare * (side_by_side ? 1 : 2) ||
      (op.x.volume() <= kFewElements && length <= most_members * kFragmentSize);
  // Single elements take a register each while they are in flight, so a thread gets fewer.
  const int share = small_shares ? kFragmentSize : vectors ? kLargeShare : kLargeShare / 2;
  const unsigned members = PowerOfTwoFor(CeilDiv(length, share), most_members);
  const dim3 block(across, members, std::clamp(kMinThreads / (across * members), 1U, 64U));
  const dim3 grid(CeilDiv(rows, block.x * block.z), parts);

  auto* kernel = &FloatRowsKernel<1, kLargeShare / 2, Op>;
  if (small_shares) kernel = &FloatRowsKernel<1, kFragmentSize, Op>;
  if (vectors && small_shares) kernel = &FloatRowsKernel<kFragmentSize, kFragmentSize, Op>;
  if (vectors && !small_shares) kernel = &FloatRowsKernel<kFragmentSize, kLargeShare, Op>;
  kernel<<<grid, block, 0, stream>>>(op, rows, length);
  return cudaGetLastError();
}

// Whether the op computes in float32, on rows of the types that a Chunk takes.
template <typename Op>
bool HasFloats(const Op& op, std::initializer_list<DataType> types) {
  return op.number == DataType::kFloat32 && RowCount(op.x) <= INT32_MAX &&
         std::ranges::all_of(types, [](DataType type) {
           return IsHalf(type) || type == DataType::kFloat32 || type == DataType::kUnset;
         });
}

}  // namespace

std::optional<cudaError_t> LaunchFloatRows(NormRows op, cudaStream_t stream) {
  if (!HasFloats(op, {op.x.type, op.y.type, op.scale.type, op.bias.type})) return std::nullopt;
  return Launch(op, {&op.x, &op.y, &op.scale, &op.bias}, 1, stream);
}

std::optional<cudaError_t> LaunchFloatRows(SoftmaxRows op, cudaStream_t stream) {
  if (!HasFloats(op, {op.x.type, op.y.type})) return std::nullopt;
  return Launch(op, {&op.x, &op.y}, 1, stream);
}

std::optional<cudaError_t> LaunchFloatRows(ReduceRows op, cudaStream_t stream) {
  if (!HasFloats(op, {op.x.type})) return std::nullopt;
  return Launch(op, {&op.x}, op.y.dim(-1), stream);
}

std::optional<cudaError_t> LaunchFloatRows(ArgmaxRows op, cudaStream_t stream) {
  if (!HasFloats(op, {op.x.type}) || op.finalists.present()) return std::nullopt;
  return Launch(op, {&op.x}, op.indices.dim(-1), stream);
}

}  // namespace kernelwire::cuda
