#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "server/plan/ir/strides.h"
#include "server/plan/passes/passes.h"

namespace kernelwire {
namespace {

// The most that any kernel requires, so moving a part changes no choice that has been made.
constexpr int64_t kPartAlignmentBytes = 16;

// Whether the value is all of a buffer in the workspace, in row-major order.
bool IsWholeBuffer(const ValueTable& values, ValueId id) {
  const ValueId storage = values.storage(id);
  const Value& owner = values[storage];
  const bool has_moved = values.storage(storage) != storage;
  return !values.tensor(id) && !has_moved && values.offset(id) == 0 && values[id].IsContiguous() &&
         owner.IsContiguous() && Volume(owner.dims) == Volume(values[id].dims);
}

// Where each input would lie in the output, or nothing if one of them has to be copied.
std::optional<std::vector<Dim>> OffsetsOfParts(const ValueTable& values,
                                               const v1::Concatenate& concatenate) {
  const auto output = static_cast<ValueId>(concatenate.output());
  const Value& whole = values[output];
  const bool parts_interleave = Volume(std::span(whole.dims).first(concatenate.axis())) != 1;
  if (parts_interleave || !IsWholeBuffer(values, output)) return std::nullopt;

  std::vector<Dim> offsets;
  absl::flat_hash_set<ValueId> buffers;
  Dim offset = 0;
  for (const int64_t input : concatenate.inputs()) {
    const auto part = static_cast<ValueId>(input);
    if (values[part].type != whole.type || !IsWholeBuffer(values, part) || !offset.valid() ||
        !FillsMultipleOf(kPartAlignmentBytes, whole.type, offset) ||
        !buffers.insert(values.storage(part)).second) {
      return std::nullopt;
    }
    offsets.push_back(offset);
    offset = offset + Volume(values[part].dims);
  }
  return offsets;
}

}  // namespace

void ConcatenateInPlace(Program& program) {
  for (Instruction& instruction : program.instructions) {
    if (!instruction.Runs(v1::Node::kConcatenate)) continue;
    const v1::Concatenate& concatenate = instruction.operation.node.concatenate();
    const std::optional<std::vector<Dim>> offsets = OffsetsOfParts(program.values, concatenate);
    if (!offsets) continue;
    for (int i = 0; i < concatenate.inputs_size(); ++i) {
      program.values.MoveInto(program.values.storage(static_cast<ValueId>(concatenate.inputs(i))),
                              static_cast<ValueId>(concatenate.output()), (*offsets)[i]);
    }
    instruction.kind = Instruction::Kind::kView;
    instruction.notes.emplace_back("its inputs are written straight into the output");
  }
  program.values.Realign();
}

}  // namespace kernelwire
