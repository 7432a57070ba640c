#include "kernels/cpu/elementwise/pointwise.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "base/element.h"
#include "kernels/common/elementwise/pointwise_functions.h"
#include "kernels/common/sub_byte.h"
#include "kernels/cpu/rows.h"

namespace kernelwire::cpu {
namespace {

using Instruction = PointwiseProgram::Instruction;
using Source = PointwiseProgram::Source;

// A block's values stay in the first-level cache, and its sub-byte elements fill whole bytes.
constexpr int kBlockElements = 256;
constexpr int64_t kTaskElements = 128 * kBlockElements;

// Runs a program over one block of elements, an instruction at a time.
class BlockInterpreter {
 public:
  BlockInterpreter(const PointwiseProgram& program, const ElementSpace& space)
      : program_(program), space_(space) {}

  void Run(int64_t first, int count) {
    first_ = first;
    count_ = count;
    for (int i = 0; i < program_.size; ++i) {
      switch (program_.instructions[i].number) {
        case DataType::kFloat32:
          Execute<float>(i);
          break;
        case DataType::kFloat64:
          Execute<double>(i);
          break;
        default:
          Execute<int64_t>(i);
      }
    }
  }

 private:
  template <typename Number>
  using Block = std::array<Number, kBlockElements>;

  template <typename Number>
  void Execute(int index) {
    const Instruction& instruction = program_.instructions[index];
    std::array<Block<Number>, PointwiseProgram::kMaxSources> sources;
    for (int i = 0; i < instruction.source_count; ++i)
      Read(instruction.sources[i], sources[i].data());
    // The function does not look at the sources that are missing, so the first can stand in.
    Number* x = sources[0].data();
    const Number* y = sources[instruction.source_count > 1 ? 1 : 0].data();
    const Number* z = sources[instruction.source_count > 2 ? 2 : 0].data();
    Block<Number> result;
    WithFunction(instruction.op, AttributesAs<Number>(instruction.attributes),
                 [&, count = count_](auto function) {
                   for (int i = 0; i < count; ++i) result[i] = function(x[i], y[i], z[i]);
                 });

    if (index + 1 < program_.size) {
      return StoreRow(results_[index].data(), instruction.result, 0, 1, count_, result.data());
    }
    const ElementSpace::Operand& output = space_.output;
    ForEachRow(output, [&](int64_t offset, int done, int count) {
      StoreRow(output.data, output.type, offset, output.strides[0], count, &result[done]);
    });
  }

  template <typename Number>
  void Read(const Source& source, Number* to) const {
    switch (source.kind) {
      case Source::Kind::kConstant:
        return void(
            std::fill_n(to, count_, Decode<Number>(source.type, program_.constants[source.index])));
      case Source::Kind::kResult:
        return LoadRow(results_[source.index].data(), source.type, 0, 1, count_, to);
      case Source::Kind::kInput:
        const ElementSpace::Operand& input = space_.inputs[source.index];
        return ForEachRow(input, [&](int64_t offset, int done, int count) {
          LoadRow(input.data, input.type, offset, input.strides[0], count, to + done);
        });
    }
  }

  // Calls body(offset in the operand, offset in the block, length) for each row's part of the
  // block.
  template <typename Body>
  void ForEachRow(const ElementSpace::Operand& operand, Body body) const {
    for (int done = 0; done < count_;) {
      const int64_t rest_of_row = space_.dims[0] - (first_ + done) % space_.dims[0];
      const int count = static_cast<int>(std::min<int64_t>(count_ - done, rest_of_row));
      body(space_.Offset(operand, first_ + done), done, count);
      done += count;
    }
  }

  const PointwiseProgram& program_;
  const ElementSpace& space_;
  int64_t first_ = 0;
  int count_ = 0;
  // Each holds contiguous elements of its instruction's result type.
  alignas(uint64_t) std::array<std::array<std::byte, sizeof(Block<uint64_t>)>,
                               PointwiseProgram::kMaxInstructions> results_;
};

}  // namespace

void Pointwise(const PointwiseProgram& program, const ElementSpace& space, Workers& workers) {
  ClearLastByte(space.output.data, space.output.type, space.volume);
  workers.ParallelFor(space.volume, kTaskElements, [&](int64_t begin, int64_t end) {
    BlockInterpreter interpreter(program, space);
    for (int64_t first = begin; first < end; first += kBlockElements) {
      interpreter.Run(first, static_cast<int>(std::min<int64_t>(kBlockElements, end - first)));
    }
  });
}

}  // namespace kernelwire::cpu
