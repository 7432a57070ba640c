#pragma once

// What the vector pointwise kernel is told to do.
//
// A thread works on 16 elements at once, so that it pays for choosing an op once per 16. It keeps
// the latest result in registers. Everything else that the program names (the inputs, and results
// that are needed later) lies in slots of shared memory, which unlike registers can be indexed at
// run time and be filled by asynchronous copies. A thread touches only its own part of each slot,
// so no thread waits for another.
//
// The 16 elements are 2 or 4 packets. A packet is as many adjacent elements in a row as make 16
// bytes of the widest tensor. Each row is cut into 2 or 4 parts and a thread takes the same packet
// of each, so neighbouring threads touch neighbouring bytes, and a thread works out only one
// position.
//
// On a large tensor a thread does several such rounds, and fetches the inputs of each while it
// computes the one before. The slots of the inputs and the output, which make up a buffer, then
// exist twice.

#include <array>
#include <cstdint>
#include <optional>

#include "kernels/common/elementwise/element_space.h"
#include "kernels/common/elementwise/pointwise_program.h"
#include "kernels/cuda/grid.h"

namespace kernelwire::cuda {

// Divides numbers below 2^31 with a multiplication and a shift:
// n / value = (high32(n * multiplier) + n) >> shift.
struct Divisor {
  uint32_t value = 1;
  uint32_t multiplier = 1;
  uint32_t shift = 0;
};

struct VectorProgram {
  static constexpr int kRank = 4;
  static constexpr int kThreadElements = 16;
  static constexpr int kWarpElements = kWarpSize * kThreadElements;
  static constexpr int kVectorBytes = 16;

  struct Tensor {
    char* data = nullptr;
    std::array<uint32_t, kRank> stride_bytes = {};
    uint64_t packet_distance_bytes = 0;
    uint32_t slot = 0;  // In bytes from the start of its buffer.
    uint8_t element_bytes = 0;
    bool has_aligned_packets = false;  // A whole packet can be moved at once.
    bool is_reread = false;            // It is broadcast, and so worth a place in the L1 cache.
  };

  // Where 16 values are read from or kept.
  struct Place {
    enum class Kind : uint8_t {
      kRegisters,
      kConstant,
      kFloat32,
      kFloat16,
      kBFloat16,
      kFp8E4M3,
      kFp8E5M2,
      kBool
    };

    Kind kind = Kind::kRegisters;  // The types are those of slots.
    bool is_in_buffer = false;     // Other slots count from the start of the warp's shared memory.
    uint32_t word = 0;             // The slot, or the constant's bits.
  };

  struct Step {
    // The commonest ops have forms of their own, which cost less to find and to run.
    enum class Form : uint8_t {
      kAffine,    // x * scale + shift.
      kHalfGelu,  // GELU, to no more than a 16-bit result needs.
      kUnary,     // `op`. This and the forms above have one source.
      kSum,       // x + scale * y.
      kProduct,
      kBinary,  // `op`.
      kSelect,  // Its condition is the last source, not the first.
    };

    Form form = Form::kUnary;
    PointwiseOp op = PointwiseOp::kIdentity;
    std::array<Place, PointwiseProgram::kMaxSources> sources;
    Place result;
    PointwiseAttributes<float> attributes;
    float scale = 1;
    float shift = -0.0F;  // Adding it changes nothing, not even a zero's sign.
  };

  // Nothing, if the space is too large or has too many dimensions.
  static std::optional<VectorProgram> Create(const PointwiseProgram& program,
                                             const ElementSpace& space);

  uint32_t positions = 0;  // One for each round of each thread.
  uint32_t rounds = 1;
  std::array<Divisor, kRank - 1> dims;  // From the innermost, which is counted in positions.
  uint32_t columns = 0;
  uint32_t packet_elements = 0;  // 4 or 8.
  uint32_t packet_distance = 0;  // In elements, from each of a thread's packets to the next.
  uint32_t thread_span = 0;      // Likewise, from the start of its first to the end of its last.
  uint32_t first_buffer = 0;     // In bytes from the start of the warp's shared memory.
  uint32_t buffer_bytes = 0;
  uint32_t warp_shared_bytes = 0;

  Tensor output;
  int input_count = 0;
  std::array<Tensor, kMaxPointwiseInputs> inputs;
  int step_count = 0;
  std::array<Step, PointwiseProgram::kMaxNodes> steps;
};

}  // namespace kernelwire::cuda
