#include <cstdint>

#include "base/element.h"
#include "kernels/common/elementwise/pointwise_functions.h"
#include "kernels/common/sub_byte.h"
#include "kernels/cuda/elementwise/pointwise.h"
#include "kernels/cuda/for_each.cuh"

namespace kernelwire::cuda {
namespace {

using Instruction = PointwiseProgram::Instruction;
using Source = PointwiseProgram::Source;

// Each item is one group of the output's elements.
struct InterpretElements {
  int64_t items() const { return CeilDiv(space.volume, GroupElements(space.output.type)); }
  __device__ bool writes_float32() const { return space.output.type == DataType::kFloat32; }

  __device__ void operator()(int64_t group) const {
    const ElementSpace::Operand& output = space.output;
    WriteGroup(output.data, output.type, space.volume, group, [&](int64_t element) {
      StoreCode(output.data, output.type, space.Offset(output, element), Evaluate(element));
    });
  }

  __device__ uint64_t Evaluate(int64_t element) const {
    uint64_t results[PointwiseProgram::kMaxInstructions];
    for (int i = 0; i < program.size; ++i) {
      const Instruction& instruction = program.instructions[i];
      uint64_t codes[PointwiseProgram::kMaxSources];
#pragma unroll 1
      for (int j = 0; j < instruction.source_count; ++j) {
        const Source source = instruction.sources[j];
        if (source.kind == Source::Kind::kInput) {
          const ElementSpace::Operand& input = space.inputs[source.index];
          codes[j] = LoadCode(input.data, input.type, space.Offset(input, element));
        } else {
          codes[j] = source.kind == Source::Kind::kResult ? results[source.index]
                                                          : program.constants[source.index];
        }
      }
      results[i] = instruction.number == DataType::kFloat32 ? Execute<float>(instruction, codes)
                   : instruction.number == DataType::kFloat64
                       ? Execute<double>(instruction, codes)
                       : Execute<int64_t>(instruction, codes);
    }
    return results[program.size - 1];
  }

  template <typename Number>
  __device__ static uint64_t Execute(const Instruction& instruction, const uint64_t* codes) {
    Number x[PointwiseProgram::kMaxSources] = {};
#pragma unroll 1
    for (int j = 0; j < instruction.source_count; ++j) {
      x[j] = Decode<Number>(instruction.sources[j].type, codes[j]);
    }
    Number result;
    WithFunction(instruction.op, AttributesAs<Number>(instruction.attributes),
                 [&](auto function) { result = function(x[0], x[1], x[2]); });
    return Encode(instruction.result, result);
  }

  PointwiseProgram program;
  ElementSpace space;
};

}  // namespace

cudaError_t LaunchPointwise(const PointwiseProgram& program, const ElementSpace& space,
                            LaunchSite site) {
  return ForEach(InterpretElements{program, space}, site);
}

}  // namespace kernelwire::cuda
