// vector_program.h describes how this kernel lays out its work.

#include <algorithm>
#include <cstdint>
#include <optional>

#include "kernels/cuda/elementwise/pointwise.h"
#include "kernels/cuda/elementwise/vector_program.h"
#include "kernels/half_pair.h"
#include "kernels/pointwise_functions.h"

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

// A thread's part of its warp's slots. The threads' vectors interleave, which avoids bank
// conflicts.
struct Slots {
  template <typename T>
  __device__ T& At(uint32_t slot, int byte) const {
    return *reinterpret_cast<T*>(first + slot + byte / kVectorBytes * (kWarpSize * kVectorBytes) +
                                 byte % kVectorBytes);
  }

  char* first;
};

struct Packet {
  __device__ char* AddressIn(const Tensor& tensor) const {
    char* address = tensor.data;
#pragma unroll
    for (int axis = 0; axis < VectorProgram::kRank; ++axis) {
      address += uint64_t{coordinates[axis]} * tensor.stride_bytes[axis];
    }
    return address;
  }

  uint32_t coordinates[VectorProgram::kRank];  // Of its first element.
  uint32_t count;                              // A row's last packet may be short.
};

template <int kWidth>
__device__ __forceinline__ Packet Locate(const VectorProgram& program, uint32_t index) {
  Packet packet;
#pragma unroll
  for (int axis = 0; axis < VectorProgram::kRank - 1; ++axis) {
    const Divisor& dim = program.dims[axis];
    const uint32_t quotient = (__umulhi(index, dim.multiplier) + index) >> dim.shift;
    packet.coordinates[axis] = index - quotient * dim.value;
    index = quotient;
  }
  packet.coordinates[VectorProgram::kRank - 1] = index;
  packet.coordinates[0] *= kWidth;
  packet.count = min(program.columns - packet.coordinates[0], uint32_t{kWidth});
  return packet;
}

template <int kBytes>
__device__ __forceinline__ void CopyAsync(void* to, const void* from, bool through_l1) {
  const auto shared = static_cast<uint32_t>(__cvta_generic_to_shared(to));
  if (kBytes < kVectorBytes || through_l1) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(shared), "l"(from), "n"(kBytes)
                 : "memory");
  } else {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared), "l"(from) : "memory");
  }
}

// Starts to copy a packet of `input` to byte `byte` of its slot.
template <int kWidth, typename Code>
__device__ __forceinline__ void LoadPacket(const Tensor& input, const Packet& packet, Slots slots,
                                           int byte) {
  constexpr int kPiece = std::min<int>(kWidth, kVectorBytes / sizeof(Code));
  using Piece = Vector<Code, kPiece>;
  const char* from = packet.AddressIn(input);
  if (kPiece == kWidth && input.has_aligned_packets && packet.count == kWidth) {
    return CopyAsync<sizeof(Piece)>(&slots.At<Piece>(input.slot, byte), from, input.is_reread);
  }
  // A packet of several pieces is always broadcast along its row.
  const uint32_t stride_bytes = kPiece == kWidth ? input.stride_bytes[0] : 0;
  Piece piece;
#pragma unroll
  for (uint32_t i = 0; i < kPiece; ++i) {
    const bool repeats = i > 0 && (stride_bytes == 0 || i >= packet.count);
    piece.codes[i] = repeats
                         ? piece.codes[0]
                         : __ldg(reinterpret_cast<const Code*>(from + uint64_t{i} * stride_bytes));
  }
#pragma unroll
  for (int i = 0; i < kWidth / kPiece; ++i)
    slots.At<Piece>(input.slot, byte + i * kVectorBytes) = piece;
}

template <int kWidth, typename Code>
__device__ __forceinline__ void StorePacket(const Tensor& output, const Packet& packet, Slots slots,
                                            int byte) {
  using Piece = Vector<Code, kWidth>;
  const Piece piece = slots.At<Piece>(output.slot, byte);
  char* to = packet.AddressIn(output);
  if (output.has_aligned_packets && packet.count == kWidth) {
    *reinterpret_cast<Piece*>(to) = piece;
    return;
  }
#pragma unroll
  for (uint32_t i = 0; i < kWidth; ++i) {
    if (i < packet.count)
      *reinterpret_cast<Code*>(to + uint64_t{i} * output.stride_bytes[0]) = piece.codes[i];
  }
}

// Calls body(Code{}) with the unsigned type of the tensor's elements.
template <typename Body>
__device__ __forceinline__ void WithCode(const Tensor& tensor, Body body) {
  if (tensor.element_bytes == 2) {
    body(uint16_t{});
  } else if (tensor.element_bytes == 4) {
    body(uint32_t{});
  } else {
    body(uint8_t{});
  }
}

// Fills the inputs' slots. Every copy is under way before the thread waits for the first.
template <int kWidth>
__device__ __forceinline__ void LoadInputs(const VectorProgram& program, uint32_t first_packet,
                                           Slots slots) {
  constexpr int kPackets = kElements / kWidth;
  Packet packets[kPackets];
#pragma unroll
  for (int p = 0; p < kPackets; ++p) {
    // Threads past the end repeat the last packet, and do not store it.
    packets[p] = Locate<kWidth>(program, min(first_packet + p * kWarpSize, program.packets - 1));
  }
#pragma unroll 1
  for (int i = 0; i < program.input_count; ++i) {
    const Tensor input = program.inputs[i];
    WithCode(input, [&]<typename Code>(Code) {
#pragma unroll
      for (int p = 0; p < kPackets; ++p)
        LoadPacket<kWidth, Code>(input, packets[p], slots, p * kWidth * sizeof(Code));
    });
  }
  asm volatile("cp.async.wait_all;" ::: "memory");
}

template <int kWidth>
__device__ __forceinline__ void StoreOutput(const VectorProgram& program, uint32_t first_packet,
                                            Slots slots) {
  WithCode(program.output, [&]<typename Code>(Code) {
    if constexpr (kWidth * sizeof(Code) <= kVectorBytes) {
#pragma unroll
      for (int p = 0; p < kElements / kWidth; ++p) {
        const uint32_t index = first_packet + p * kWarpSize;
        if (index >= program.packets) return;
        StorePacket<kWidth, Code>(program.output, Locate<kWidth>(program, index), slots,
                                  p * kWidth * sizeof(Code));
      }
    }
  });
}

// Calls decode(word, values) on each word of a slot, with the values that belong to it.
template <int kPerWord, typename Decoder>
__device__ __forceinline__ void ReadSlot(Slots slots, uint32_t slot, Values& values,
                                         Decoder decode) {
  using Words = Vector<uint32_t, 4>;
#pragma unroll
  for (int v = 0; v < kElements / kPerWord / 4; ++v) {
    const Words words = slots.At<Words>(slot, v * kVectorBytes);
#pragma unroll
    for (int w = 0; w < 4; ++w) decode(words.codes[w], &values[(4 * v + w) * kPerWord]);
  }
}

template <int kPerWord, typename Encoder>
__device__ __forceinline__ void WriteSlot(Slots slots, uint32_t slot, const Values& values,
                                          Encoder encode) {
  using Words = Vector<uint32_t, 4>;
#pragma unroll
  for (int v = 0; v < kElements / kPerWord / 4; ++v) {
    Words words;
#pragma unroll
    for (int w = 0; w < 4; ++w) words.codes[w] = encode(&values[(4 * v + w) * kPerWord]);
    slots.At<Words>(slot, v * kVectorBytes) = words;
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
      return ReadSlot<1>(slots, place.word, values,
                         [](uint32_t word, float* x) { *x = __uint_as_float(word); });
    case Place::Kind::kFloat16:
      return ReadSlot<2>(slots, place.word, values, [](uint32_t word, float* x) {
        DecodePair<DataType::kFloat16>(word, x[0], x[1]);
      });
    case Place::Kind::kBFloat16:
      return ReadSlot<2>(slots, place.word, values, [](uint32_t word, float* x) {
        DecodePair<DataType::kBFloat16>(word, x[0], x[1]);
      });
    default:
      return ReadSlot<4>(slots, place.word, values, [](uint32_t word, float* x) {
#pragma unroll
        for (int i = 0; i < 4; ++i) x[i] = (word & 0xFFU << 8 * i) != 0;
      });
  }
}

__device__ __forceinline__ void Keep(Place place, Slots slots, const Values& values) {
  switch (place.kind) {
    case Place::Kind::kFloat32:
      return WriteSlot<1>(slots, place.word, values,
                          [](const float* x) { return __float_as_uint(*x); });
    case Place::Kind::kFloat16:
      return WriteSlot<2>(slots, place.word, values, [](const float* x) {
        return EncodePair<DataType::kFloat16>(x[0], x[1]);
      });
    case Place::Kind::kBFloat16:
      return WriteSlot<2>(slots, place.word, values, [](const float* x) {
        return EncodePair<DataType::kBFloat16>(x[0], x[1]);
      });
    default:
      return WriteSlot<4>(slots, place.word, values, [](const float* x) {
        return (x[0] != 0) | (x[1] != 0) << 8 | (x[2] != 0) << 16 | (x[3] != 0) << 24;
      });
  }
}

// Replaces `x`, the latest result, by that of `step`.
__device__ __forceinline__ void Execute(const Step& step, Slots slots, Values& x) {
  Values y;
  uint32_t conditions = 0;
  if (step.form >= Step::Form::kBinary) {
    if (step.form == Step::Form::kSelect) {
      Read(step.sources[2], slots, x, y);
#pragma unroll
      for (int e = 0; e < kElements; ++e) conditions |= y[e] != 0 ? 1U << e : 0;
    }
    Read(step.sources[1], slots, x, y);
  }
  if (step.sources[0].kind != Place::Kind::kRegisters) Read(step.sources[0], slots, x, x);

  if (step.form == Step::Form::kAffine) {
#pragma unroll
    for (float& value : x) value = fmaf(value, step.scale, step.shift);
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

__global__ void __launch_bounds__(kMaxWarps* kWarpSize, kBlocksPerMultiprocessor)
    VectorPointwiseKernel(const __grid_constant__ VectorProgram program) {
  extern __shared__ __align__(kVectorBytes) char shared[];
  const uint32_t warp = threadIdx.x / kWarpSize;
  const uint32_t lane = threadIdx.x % kWarpSize;
  const Slots slots{shared + warp * program.warp_shared_bytes + lane * kVectorBytes};
  const bool is_wide = program.packet_elements == 8;
  const uint32_t warp_packets =
      is_wide ? VectorProgram::kWarpElements / 8 : VectorProgram::kWarpElements / 4;
  const uint32_t warp_first = (blockIdx.x * (blockDim.x / kWarpSize) + warp) * warp_packets;
  if (warp_first >= program.packets) return;

  is_wide ? LoadInputs<8>(program, warp_first + lane, slots)
          : LoadInputs<4>(program, warp_first + lane, slots);
  Values latest;
#pragma unroll 1
  for (int i = 0; i < program.step_count; ++i) Execute(program.steps[i], slots, latest);
  asm volatile("" ::: "memory");  // The output's slot is read as another type than it was written.
  is_wide ? StoreOutput<8>(program, warp_first + lane, slots)
          : StoreOutput<4>(program, warp_first + lane, slots);
}

}  // namespace

cudaError_t LaunchVectorPointwise(const PointwiseProgram& program, const ElementSpace& space,
                                  cudaStream_t stream) {
  if (space.volume == 0) return cudaSuccess;
  const std::optional<VectorProgram> vector = VectorProgram::Create(program, space);
  if (!vector) return LaunchPointwise(program, space, stream);

  static_assert((kMaxPointwiseInputs + PointwiseProgram::kMaxNodes) * VectorProgram::kWarpElements *
                    sizeof(float) <=
                kMaxSharedBytes);
  const uint32_t warps = std::min<uint32_t>(kMaxWarps, kMaxSharedBytes / vector->warp_shared_bytes);
  const uint32_t blocks =
      CeilDiv(vector->packets, warps * VectorProgram::kWarpElements / vector->packet_elements);
  VectorPointwiseKernel<<<blocks, warps * kWarpSize, warps * vector->warp_shared_bytes, stream>>>(
      *vector);
  return cudaGetLastError();
}

}  // namespace kernelwire::cuda
