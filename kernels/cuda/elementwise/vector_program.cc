#include "kernels/cuda/elementwise/vector_program.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <span>
#include <utility>

#include "kernels/common/elementwise/pointwise_functions.h"

namespace kernelwire::cuda {
namespace {

using Place = VectorProgram::Place;
using Source = PointwiseProgram::Source;
using Step = VectorProgram::Step;

Divisor MakeDivisor(int64_t value) {
  const auto divisor = static_cast<uint32_t>(value);
  const auto shift = static_cast<uint32_t>(std::bit_width(divisor - 1));
  const uint64_t excess = (uint64_t{1} << shift) - divisor;
  return {.value = divisor,
          .multiplier = static_cast<uint32_t>((excess << 32) / divisor + 1),
          .shift = shift};
}

int ElementBytes(DataType type) { return BitsOf(type) / 8; }

Place::Kind SlotKind(DataType type) {
  switch (type) {
    case DataType::kFloat32:
      return Place::Kind::kFloat32;
    case DataType::kFloat16:
      return Place::Kind::kFloat16;
    case DataType::kBFloat16:
      return Place::Kind::kBFloat16;
    case DataType::kFp8E4M3:
      return Place::Kind::kFp8E4M3;
    case DataType::kFp8E5M2:
      return Place::Kind::kFp8E5M2;
    default:
      return Place::Kind::kBool;
  }
}

Place PlaceOf(const VectorProgram::Tensor& tensor, DataType type) {
  return {.kind = SlotKind(type), .is_in_buffer = true, .word = tensor.slot};
}

uint32_t SlotBytes(DataType type) { return VectorProgram::kWarpElements * ElementBytes(type); }

bool FitsIn32Bits(const ElementSpace::Operand& operand) {
  return std::ranges::max(operand.strides) <=
         std::numeric_limits<uint32_t>::max() / ElementBytes(operand.type);
}

VectorProgram::Tensor Describe(const ElementSpace::Operand& operand, int rank,
                               const VectorProgram& vector) {
  const int element_bytes = ElementBytes(operand.type);
  VectorProgram::Tensor tensor{.data = static_cast<char*>(operand.data),
                               .element_bytes = static_cast<uint8_t>(element_bytes)};
  auto row_starts = reinterpret_cast<uintptr_t>(operand.data);
  for (int axis = 0; axis < rank; ++axis) {
    tensor.stride_bytes[axis] = static_cast<uint32_t>(operand.strides[axis] * element_bytes);
    tensor.is_reread |= operand.strides[axis] == 0;
    if (axis > 0) row_starts |= tensor.stride_bytes[axis];
  }
  tensor.has_aligned_packets =
      operand.strides[0] == 1 && row_starts % (vector.packet_elements * element_bytes) == 0;
  tensor.packet_distance_bytes = uint64_t{vector.packet_distance} * tensor.stride_bytes[0];
  return tensor;
}

// Whether the source of instruction `reader` is still in the registers, and rightly rounded there.
bool IsInRegisters(const Source& source, int reader) {
  return source.kind == Source::Kind::kResult && source.index == reader - 1 &&
         source.type == DataType::kFloat32;
}

void ChooseForm(const PointwiseProgram::Instruction& instruction, Step& step) {
  using enum PointwiseOp;
  auto& [x, y, z] = step.sources;
  if (step.op == kGelu && IsHalf(instruction.result)) step.form = Step::Form::kHalfGelu;
  if (instruction.source_count == 1) return;
  if (step.op == kSelect) {
    step.form = Step::Form::kSelect;
    step.sources = {y, z, x};
    return;
  }
  step.form = Step::Form::kBinary;
  if (step.op != kAdd && step.op != kSub && step.op != kMul) return;

  const bool constant_is_first = x.kind == Place::Kind::kConstant;
  if (constant_is_first || y.kind == Place::Kind::kConstant) {
    if (constant_is_first) std::swap(x, y);
    step.form = Step::Form::kAffine;
    (step.op == kMul ? step.scale : step.shift) = std::bit_cast<float>(y.word);
    if (step.op == kSub) (constant_is_first ? step.scale : step.shift) *= -1;
    return;
  }
  step.form = step.op == kMul ? Step::Form::kProduct : Step::Form::kSum;
  if (step.op == kSub) {
    step.scale = -1;
  } else if (y.kind == Place::Kind::kRegisters) {
    std::swap(x, y);  // Only the first source can use the latest result without moving it.
  }
}

// Adds the steps, and slots for those results that need one. The buffers follow these.
void AddSteps(const PointwiseProgram& program, VectorProgram& vector) {
  vector.step_count = program.size;
  for (int i = 0; i < program.size; ++i) {
    const PointwiseProgram::Instruction& instruction = program.instructions[i];
    Step& step = vector.steps[i];
    step = {.op = instruction.op, .attributes = AttributesAs<float>(instruction.attributes)};
    for (int j = 0; j < instruction.source_count; ++j) {
      const Source& source = instruction.sources[j];
      if (source.kind == Source::Kind::kInput) {
        step.sources[j] = PlaceOf(vector.inputs[source.index], source.type);
      } else if (source.kind == Source::Kind::kConstant) {
        step.sources[j] = {.kind = Place::Kind::kConstant,
                           .word = static_cast<uint32_t>(program.constants[source.index])};
      } else if (!IsInRegisters(source, i)) {
        Place& kept = vector.steps[source.index].result;
        if (kept.kind == Place::Kind::kRegisters) {
          kept = {.kind = SlotKind(source.type), .word = vector.warp_shared_bytes};
          vector.warp_shared_bytes += SlotBytes(source.type);
        }
        step.sources[j] = kept;
      }
    }
    ChooseForm(instruction, step);
  }
  vector.steps[program.size - 1].result =
      PlaceOf(vector.output, program.instructions[program.size - 1].result);
}

// Rounds must leave many waves of blocks, so that the last is a small part of the whole, and a
// second buffer must not leave room for fewer warps.
uint32_t RoundsFor(const VectorProgram& vector) {
  constexpr uint32_t kLeastThreads = 1 << 20;
  constexpr uint32_t kMaxRounds = 4;
  constexpr uint32_t kSharedBytesAtFullOccupancy = 6 * 1024;
  if (vector.warp_shared_bytes + 2 * vector.buffer_bytes > kSharedBytesAtFullOccupancy) return 1;
  return std::clamp(vector.positions / kLeastThreads, 1U, kMaxRounds);
}

}  // namespace

std::optional<VectorProgram> VectorProgram::Create(const PointwiseProgram& program,
                                                   const ElementSpace& space) {
  const std::span inputs(space.inputs.data(), space.input_count);
  // A row of several elements has at most half as many positions, so their number is below 2^31.
  if (space.rank > kRank || space.volume > std::numeric_limits<uint32_t>::max() ||
      !FitsIn32Bits(space.output) || !std::ranges::all_of(inputs, FitsIn32Bits)) {
    return std::nullopt;
  }
  const auto streams_float32 = [](const ElementSpace::Operand& operand) {
    return operand.type == DataType::kFloat32 && operand.strides[0] != 0;
  };
  VectorProgram vector;
  vector.packet_elements =
      streams_float32(space.output) || std::ranges::any_of(inputs, streams_float32) ? 4 : 8;
  vector.columns = static_cast<uint32_t>(space.dims[0]);
  const auto row_positions = static_cast<uint32_t>(CeilDiv(space.dims[0], kThreadElements));
  vector.packet_distance = row_positions * vector.packet_elements;
  vector.thread_span = (kThreadElements / vector.packet_elements - 1) * vector.packet_distance +
                       vector.packet_elements;
  vector.positions = static_cast<uint32_t>(space.volume / space.dims[0] * row_positions);
  vector.dims = {MakeDivisor(row_positions), MakeDivisor(space.dims[1]),
                 MakeDivisor(space.dims[2])};

  vector.output = Describe(space.output, space.rank, vector);
  for (const ElementSpace::Operand& input : inputs) {
    Tensor& tensor = vector.inputs[vector.input_count++];
    tensor = Describe(input, space.rank, vector);
    tensor.slot = vector.buffer_bytes;
    vector.buffer_bytes += SlotBytes(input.type);
  }
  // Nothing is read after the last step, so the output can overwrite the inputs.
  vector.buffer_bytes = std::max(vector.buffer_bytes, SlotBytes(space.output.type));
  AddSteps(program, vector);
  vector.rounds = RoundsFor(vector);
  vector.first_buffer = vector.warp_shared_bytes;
  vector.warp_shared_bytes += (vector.rounds > 1 ? 2 : 1) * vector.buffer_bytes;
  return vector;
}

}  // namespace kernelwire::cuda
