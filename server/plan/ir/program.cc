#include "server/plan/ir/program.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "graph/ir/operands.h"

namespace kernelwire {

Instruction Instruction::Of(Operation operation, const ValueTable& values) {
  Instruction instruction = {.operation = std::move(operation)};
  ValueIds offsets;
  for (const Operand& operand : OperandsOf(instruction.operation.node)) {
    const auto id = static_cast<ValueId>(operand.tensor);
    (operand.is_output() ? instruction.writes : instruction.reads).push_back(id);
    if (operand.role == v1::OPERAND_ROLE_UPDATED) instruction.updates = values.storage(id);
    if (const auto& ragged = values[id].ragged) offsets.push_back(ragged->offsets);
  }
  instruction.reads.insert(instruction.reads.end(), offsets.begin(), offsets.end());
  return instruction;
}

void Instruction::Absorb(Instruction& other) {
  for (const ValueId written : other.writes) {
    reads.erase(std::remove(reads.begin(), reads.end(), written), reads.end());
  }
  reads.insert(reads.end(), other.reads.begin(), other.reads.end());
  std::vector<NodeId>& sources = operation.sources;
  for (const NodeId source : other.operation.sources) {
    // A rewrite may have made several instructions of one node.
    if (std::ranges::count(sources, source) == 0) sources.push_back(source);
  }
  notes.insert(notes.end(), other.notes.begin(), other.notes.end());
  other.kind = Kind::kFused;
}

Program::Program(const Graph& graph)
    : values(graph.tensors()), is_written(graph.tensors().size()), allow_tf32(graph.allow_tf32()) {
  instructions.reserve(graph.nodes().size());
  for (const v1::Node& node : graph.nodes()) {
    const auto id = static_cast<NodeId>(instructions.size());
    instructions.push_back(Instruction::Of({.node = node, .sources = {id}}, values));
    for (const ValueId output : instructions.back().writes)
      is_written[values.storage(output)] = true;
  }
}

void Program::EraseFused() {
  std::erase_if(instructions, [](const Instruction& instruction) {
    return instruction.kind == Instruction::Kind::kFused;
  });
}

}  // namespace kernelwire
