#include "server/plan/passes/rewrites/emitter.h"

#include <bit>
#include <cstdint>
#include <utility>
#include <vector>

#include "server/plan/ir/strides.h"

namespace kernelwire::rewrites {

ValueId Emitter::Place(const Layout& layout) {
  const auto [entry, is_new] = last_placed_.try_emplace(layout.base);
  auto& [placed, id] = entry->second;
  if (is_new || placed != layout) {
    placed = layout;
    id = layout.IsStrided() ? View(layout) : Copy(layout);
  }
  return id;
}

ValueId Emitter::View(const Layout& layout) {
  Dims dims = layout.dims();
  Dims strides;
  for (const Layout::Axis& axis : layout.axes) strides.push_back(axis.empty() ? 0 : axis[0].stride);
  const Value& base = values_[layout.base];
  if (layout.offset == 0 && dims == base.dims && HasStrides(base, strides)) return layout.base;
  return values_.AddView(layout.base, std::move(dims), std::move(strides), layout.offset);
}

ValueId Emitter::Copy(const Layout& layout) {
  Layout extents = {.base = layout.base, .offset = layout.offset};
  for (const Layout::Axis& axis : layout.axes) {
    for (const Layout::Extent& extent : axis) extents.axes.push_back({extent});
  }
  const ValueId copy = Compute(v1::POINTWISE_MODE_IDENTITY, {View(extents)}, TypeOf(layout.base));
  return values_.AddView(copy, layout.dims(), {});
}

ValueId Emitter::Constant(float number) {
  const auto [entry, is_new] = constants_.try_emplace(number);
  if (is_new) {
    entry->second = values_.AddConstant(DataType::kFloat32, std::bit_cast<uint32_t>(number));
  }
  return entry->second;
}

ValueId Emitter::Compute(v1::PointwiseMode mode, const std::vector<ValueId>& inputs,
                         DataType type) {
  const auto [entry, is_new] = computed_.try_emplace({mode, inputs, type});
  if (!is_new) return entry->second;

  Dims dims;
  for (const ValueId id : inputs) {
    const Value& input = values_[id];
    while (dims.size() < input.dims.size()) dims.insert(dims.begin(), Dim(1));
    for (int back = 1; back <= input.rank(); ++back) {
      if (input.dim(-back) != 1) dims[dims.size() - back] = input.dim(-back);
    }
  }
  entry->second = values_.AddTemporary(type, std::move(dims));
  Append(PointwiseNode(mode, inputs, entry->second));
  return entry->second;
}

Instruction& Emitter::Append(v1::Node node) {
  node.set_compute_data_type(v1::DATA_TYPE_FLOAT32);
  return program_.instructions.emplace_back(
      Instruction::Of({.node = std::move(node), .sources = {source_}}, values_));
}

v1::Node PointwiseNode(v1::PointwiseMode mode, const std::vector<ValueId>& inputs, ValueId output) {
  v1::Node node;
  v1::Pointwise& pointwise = *node.mutable_pointwise();
  pointwise.set_mode(mode);
  pointwise.mutable_inputs()->Assign(inputs.begin(), inputs.end());
  pointwise.set_output(output);
  return node;
}

}  // namespace kernelwire::rewrites
