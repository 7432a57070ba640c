#pragma once

#include <span>
#include <vector>

#include "graph/ir/graph.h"
#include "kernels/common/matrices.h"

namespace kernelwire {

struct Program;

// An input that the fast matmul kernels would rather read transposed: weights given as [K, N], or
// their scales or zero points.
struct Repacking {
  TensorId tensor = 0;
  Matrices matrices;            // What its memory holds as declared.
  Dims strides;                 // Of the tensor, once those are transposed.
  std::vector<NodeId> readers;  // The nodes whose b it is.
};

// Ordered by tensor. It takes only inputs that nothing else reads. It runs after AssignLayouts.
std::vector<Repacking> FindRepackings(const Graph& graph, const Program& program);
// Null if that tensor has none.
const Repacking* FindRepacking(std::span<const Repacking> ordered, TensorId tensor);

}  // namespace kernelwire
