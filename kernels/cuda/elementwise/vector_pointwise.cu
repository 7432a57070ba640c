// vector_program.h describes how this kernel lays out its work.

#include <cuda_fp8.h>

#include <algorithm>
#include <cstdint>
#include <optional>

#include "kernels/common/elementwise/pointwise_functions.h"
#include "kernels/common/half_pair.h"
#include "kernels/cuda/elementwise/pointwise.h"
#include "kernels/cuda/elementwise/vector_program.h"
#include "kernels/cuda/overlapped_launch.cuh"

namespace kernelwire::cuda {
namespace {

using Place = VectorProgram::Place;
using Step = VectorProgram::Step;
using Tensor = VectorProgram::Tensor;

constexpr int kElements = VectorProgram::kThreadElements;
constexpr int kVectorBytes = VectorProgram::kVectorBytes;
constexpr int kMaxWarps = 4;
constexpr int kBlocksPerMultiprocessor = 8;
constexpr int kMaxSharedBytes = 48 * 1024;

using Values = float[kElements];

template <typename Code, int kCount>
struct alignas(sizeof(Code) * kCount) Vector {
  Code codes[kCount];
};

// A thread's part of a slot. The threads' vectors interleave, which avoids bank conflicts.
struct Slot {
  __device__ uint32_t Address(int byte) const {
    return first + byte / kVectorBytes * (kWarpSize * kVectorBytes) + byte % kVectorBytes;
  }

  template <typename T>
  __device__ T& At(int byte) const {
    return *static_cast<T*>(__cvta_shared_to_generic(Address(byte)));
  }

  uint32_t first;  // An address in shared memory.
};

// The slots that one round of a thread uses.
struct Slots {
  __device__ Slot operator[](const Tensor& tensor) const { return {buffer + tensor.slot}; }
  __device__ Slot operator[](Place place) const {
    return {(place.is_in_buffer ? buffer : first) + place.word};
  }

  uint32_t first;
  uint32_t buffer;
};

// Where a thread's packets are. All lie in one row.
struct Position {
  __device__ Position(const VectorProgram& program, uint32_t index) {
#pragma unroll
    for (int axis = 0; axis < VectorProgram::kRank - 1; ++axis) {
      const Divisor& dim = program.dims[axis];
      const uint32_t quotient = (__umulhi(index, dim.multiplier) + index) >> dim.shift;
      coordinates[axis] = index - quotient * dim.value;
      index = quotient;
    }
    coordinates[VectorProgram::kRank - 1] = index;
    coordinates[0] *= program.packet_elements;
    rest_of_row = program.columns - coordinates[0];
    is_whole = rest_of_row >= program.thread_span;
  }

  __device__ char* FirstIn(const Tensor& tensor) const {
    uint64_t offset = 0;
#pragma unroll
    for (int axis = 0; axis < VectorProgram::kRank; ++axis) {
      offset += uint64_t{coordinates[axis]} * tensor.stride_bytes[axis];
    }
    return tensor.data + offset;
  }

  // Whether the row reaches the thread's element number `element`.
  template <int kWidth>
  __device__ bool Has(const VectorProgram& program, int element) const {
    return element % kWidth <
           rest_of_row - min(rest_of_row, element / kWidth * program.packet_distance);
  }

  uint32_t coordinates[VectorProgram::kRank];  // Of its first element.
  uint32_t rest_of_row;
  bool is_whole;  // The row reaches all of them.
};

template <int kBytes>
__device__ __forceinline__ void CopyAsync(uint32_t to, const void* from, bool through_l1) {
  if (kBytes < kVectorBytes || through_l1) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(to), "l"(from), "n"(kBytes)
                 : "memory");
  } else {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
  }
}

// Starts to fill the thread's part of the slot of `input`.
template <int kWidth, typename Code>
__device__ __forceinline__ void Load(const VectorProgram& program, const Tensor& input,
                                     const Position& position, Slot slot) {
  constexpr int kPackets = kElements / kWidth;
  constexpr int kPacketBytes = kWidth * sizeof(Code);
  const char* first = position.FirstIn(input);
  if (input.has_aligned_packets && position.is_whole) {
#pragma unroll
    for (int p = 0; p < kPackets; ++p) {
      CopyAsync<kPacketBytes>(slot.Address(p * kPacketBytes),
                              first + p * input.packet_distance_bytes, input.is_reread);
    }
    return;
  }
  constexpr int kPerVector = kVectorBytes / sizeof(Code);
  Vector<Code, kPerVector> vectors[kElements / kPerVector];
  const Code head = *reinterpret_cast<const Code*>(first);
#pragma unroll
  for (int e = 0; e < kElements; ++e) vectors[e / kPerVector].codes[e % kPerVector] = head;
  if (input.stride_bytes[0] != 0) {
#pragma unroll
    for (int e = 1; e < kElements; ++e) {
      if (!position.Has<kWidth>(program, e)) continue;
      const char* from = first + e / kWidth * input.packet_distance_bytes +
                         e % kWidth * uint64_t{input.stride_bytes[0]};
      vectors[e / kPerVector].codes[e % kPerVector] = *reinterpret_cast<const Code*>(from);
    }
  }
#pragma unroll
  for (int v = 0; v < kElements / kPerVector; ++v) {
    slot.At<Vector<Code, kPerVector>>(v * kVectorBytes) = vectors[v];
  }
}

// Empties the thread's part of the output's slot.
template <int kWidth, typename Code>
__device__ __forceinline__ void Store(const VectorProgram& program, const Position& position,
                                      Slot slot) {
  using Packet = Vector<Code, kWidth>;
  const Tensor& output = program.output;
  char* first = position.FirstIn(output);
  if (output.has_aligned_packets && position.is_whole) {
#pragma unroll
    for (int p = 0; p < kElements / kWidth; ++p) {
      *reinterpret_cast<Packet*>(first + p * output.packet_distance_bytes) =
          slot.At<Packet>(p * sizeof(Packet));
    }
    return;
  }
#pragma unroll
  for (int e = 0; e < kElements; ++e) {
    if (!position.Has<kWidth>(program, e)) continue;
    char* to = first + e / kWidth * output.packet_distance_bytes +
               e % kWidth * uint64_t{output.stride_bytes[0]};
    *reinterpret_cast<Code*>(to) = slot.At<Code>(e * sizeof(Code));
  }
}

// Calls body<elements per packet, the unsigned type of the tensor's elements>().
template <typename Body>
__device__ __forceinline__ void WithPacket(const VectorProgram& program, const Tensor& tensor,
                                           Body body) {
  // Four-byte elements in packets of eight are broadcast along their row, so either width will do.
  if (tensor.element_bytes == 4) return body.template operator()<4, uint32_t>();
  const bool is_wide = program.packet_elements == 8;
  if (tensor.element_bytes == 2) {
    return is_wide ? body.template operator()<8, uint16_t>()
                   : body.template operator()<4, uint16_t>();
  }
  return is_wide ? body.template operator()<8, uint8_t>() : body.template operator()<4, uint8_t>();
}

// Calls decode(word, values) on each word of a slot, with the values that belong to it.
template <int kPerWord, typename Decoder>
__device__ __forceinline__ void ReadSlot(Slot slot, Values& values, Decoder decode) {
  using Words = Vector<uint32_t, 4>;
#pragma unroll
  for (int v = 0; v < kElements / kPerWord / 4; ++v) {
    const Words words = slot.At<Words>(v * kVectorBytes);
#pragma unroll
    for (int w = 0; w < 4; ++w) decode(words.codes[w], &values[(4 * v + w) * kPerWord]);
  }
}

template <int kPerWord, typename Encoder>
__device__ __forceinline__ void WriteSlot(Slot slot, const Values& values, Encoder encode) {
  using Words = Vector<uint32_t, 4>;
#pragma unroll
  for (int v = 0; v < kElements / kPerWord / 4; ++v) {
    Words words;
#pragma unroll
    for (int w = 0; w < 4; ++w) words.codes[w] = encode(&values[(4 * v + w) * kPerWord]);
    slot.At<Words>(v * kVectorBytes) = words;
  }
}

template <__nv_fp8_interpretation_t kFormat>
__device__ __forceinline__ void DecodeFp8Word(uint32_t word, float* x) {
#pragma unroll
  for (int i = 0; i < 4; i += 2) {
    const __half2_raw pair =
        __nv_cvt_fp8x2_to_halfraw2(static_cast<uint16_t>(word >> 8 * i), kFormat);
    DecodePair<DataType::kFloat16>(pair.x | pair.y << 16, x[i], x[i + 1]);
  }
}

__device__ __forceinline__ void Read(Place place, Slots slots, const Values& latest,
                                     Values& values) {
  switch (place.kind) {
    case Place::Kind::kRegisters:
#pragma unroll
      for (int i = 0; i < kElements; ++i) values[i] = latest[i];
      return;
    case Place::Kind::kConstant:
#pragma unroll
      for (float& value : values) value = __uint_as_float(place.word);
      return;
    case Place::Kind::kFloat32:
      return ReadSlot<1>(slots[place], values,
                         [](uint32_t word, float* x) { *x = __uint_as_float(word); });
    case Place::Kind::kFloat16:
      return ReadSlot<2>(slots[place], values, [](uint32_t word, float* x) {
        DecodePair<DataType::kFloat16>(word, x[0], x[1]);
      });
    case Place::Kind::kBFloat16:
      return ReadSlot<2>(slots[place], values, [](uint32_t word, float* x) {
        DecodePair<DataType::kBFloat16>(word, x[0], x[1]);
      });
    case Place::Kind::kFp8E4M3:
      return ReadSlot<4>(slots[place], values, DecodeFp8Word<__NV_E4M3>);
    case Place::Kind::kFp8E5M2:
      return ReadSlot<4>(slots[place], values, DecodeFp8Word<__NV_E5M2>);
    default:
      return ReadSlot<4>(slots[place], values, [](uint32_t word, float* x) {
#pragma unroll
        for (int i = 0; i < 4; ++i) x[i] = (word & 0xFFU << 8 * i) != 0;
      });
  }
}

__device__ __forceinline__ void Keep(Place place, Slots slots, const Values& values) {
  switch (place.kind) {
    case Place::Kind::kFloat32:
      return WriteSlot<1>(slots[place], values, [](const float* x) { return __float_as_uint(*x); });
    case Place::Kind::kFloat16:
      return WriteSlot<2>(slots[place], values, [](const float* x) {
        return EncodePair<DataType::kFloat16>(x[0], x[1]);
      });
    case Place::Kind::kBFloat16:
      return WriteSlot<2>(slots[place], values, [](const float* x) {
        return EncodePair<DataType::kBFloat16>(x[0], x[1]);
      });
    default:
      return WriteSlot<4>(slots[place], values, [](const float* x) {
        return (x[0] != 0) | (x[1] != 0) << 8 | (x[2] != 0) << 16 | (x[3] != 0) << 24;
      });
  }
}

// Replaces `x`, the latest result, by that of `step`. `y` is scratch.
__device__ __forceinline__ void Execute(const Step& step, Slots slots, Values& x, Values& y) {
  uint32_t conditions = 0;
  if (step.form > Step::Form::kUnary) {
    if (step.form == Step::Form::kSelect) {
      Read(step.sources[2], slots, x, y);
#pragma unroll
      for (int e = 0; e < kElements; ++e) conditions |= y[e] != 0 ? 1U << e : 0;
    }
    Read(step.sources[1], slots, x, y);
  }
  if (step.sources[0].kind != Place::Kind::kRegisters) Read(step.sources[0], slots, x, x);

  if (step.form == Step::Form::kSum) {
#pragma unroll
    for (int e = 0; e < kElements; ++e) x[e] = fmaf(y[e], step.scale, x[e]);
  } else if (step.form == Step::Form::kProduct) {
#pragma unroll
    for (int e = 0; e < kElements; ++e) x[e] *= y[e];
  } else if (step.form == Step::Form::kAffine) {
#pragma unroll
    for (float& value : x) value = fmaf(value, step.scale, step.shift);
  } else if (step.form == Step::Form::kHalfGelu) {
#pragma unroll
    for (float& value : x) value = GeluFor16Bits(value);
  } else if (step.form == Step::Form::kSelect) {
#pragma unroll
    for (int e = 0; e < kElements; ++e) x[e] = (conditions & 1U << e) != 0 ? x[e] : y[e];
  } else {
    WithFunction(step.op, step.attributes, [&](auto function) {
#pragma unroll
      for (int e = 0; e < kElements; ++e) x[e] = function(x[e], y[e], 0);
    });
  }
  if (step.result.kind != Place::Kind::kRegisters) Keep(step.result, slots, x);
}

// Starts to fetch the inputs at position number `index`.
__device__ __forceinline__ void StartRound(const VectorProgram& program, uint32_t index,
                                           Slots slots) {
  const Position position(program, index);
#pragma unroll 1
  for (int i = 0; i < program.input_count; ++i) {
    const Tensor& input = program.inputs[i];
    WithPacket(program, input, [&]<int kWidth, typename Code>() {
      Load<kWidth, Code>(program, input, position, slots[input]);
    });
  }
}

__device__ __forceinline__ void FinishRound(const VectorProgram& program, uint32_t index,
                                            Slots slots) {
  // Initialized, since undefined values would stay live in registers while the next round starts.
  Values latest = {};
  Values scratch = {};
#pragma unroll 1
  for (int i = 0; i < program.step_count; ++i) Execute(program.steps[i], slots, latest, scratch);
  asm volatile("" ::: "memory");  // The output's slot is read as another type than it was written.
  const Position position(program, index);
  WithPacket(program, program.output, [&]<int kWidth, typename Code>() {
    Store<kWidth, Code>(program, position, slots[program.output]);
  });
}

__global__ void __launch_bounds__(kMaxWarps* kWarpSize, kBlocksPerMultiprocessor)
    VectorPointwiseKernel(const __grid_constant__ VectorProgram program) {
  extern __shared__ __align__(kVectorBytes) char shared[];
  uint32_t first = static_cast<uint32_t>(__cvta_generic_to_shared(shared)) +
                   threadIdx.x / kWarpSize * program.warp_shared_bytes +
                   threadIdx.x % kWarpSize * kVectorBytes;
  asm("" : "+r"(first));  // Or the compiler works it out again for every access.
  const auto slots_of = [&](uint32_t round) {
    return Slots{first, first + program.first_buffer + round % 2 * program.buffer_bytes};
  };

  FollowEarlierKernels(program.output.element_bytes == sizeof(float));
  // Each turn starts one round and finishes the one before.
  uint32_t index = blockIdx.x * blockDim.x * program.rounds + threadIdx.x;
#pragma unroll 1
  for (uint32_t round = 0;; ++round, index += blockDim.x) {
    const bool has_more = round < program.rounds && index < program.positions;
    if (has_more) StartRound(program, index, slots_of(round));
    asm volatile("cp.async.commit_group; cp.async.wait_group 1;" ::: "memory");
    if (round > 0) FinishRound(program, index - blockDim.x, slots_of(round - 1));
    if (!has_more) return;
  }
}

}  // namespace

cudaError_t LaunchVectorPointwise(const PointwiseProgram& program, const ElementSpace& space,
                                  LaunchSite site) {
  if (space.volume == 0) return cudaSuccess;
  const std::optional<VectorProgram> vector = VectorProgram::Create(program, space);
  if (!vector) return LaunchPointwise(program, space, site);

  constexpr int kMaxSlots = kMaxPointwiseInputs + PointwiseProgram::kMaxNodes;
  static_assert(kMaxSlots * VectorProgram::kWarpElements * sizeof(float) <= kMaxSharedBytes);
  const uint32_t warps = std::min<uint32_t>(kMaxWarps, kMaxSharedBytes / vector->warp_shared_bytes);
  const uint32_t blocks = CeilDiv(vector->positions, warps * kWarpSize * vector->rounds);
  return LaunchOverlapped<VectorPointwiseKernel>(
      {blocks, warps * kWarpSize, size_t{warps} * vector->warp_shared_bytes}, site, *vector);
}

}  // namespace kernelwire::cuda
