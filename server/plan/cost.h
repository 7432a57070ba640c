#pragma once

#include <chrono>
#include <vector>

#include "graph/ir/dim.h"
#include "graph/ir/graph.h"
#include "server/device/device_info.h"

namespace kernelwire {

using Seconds = std::chrono::duration<double>;

// An estimate of a call's work, from its sizes alone. Lengths in tensor data count as their maxima,
// and fusion is ignored. The fields are doubles because products of valid sizes overflow int64.
struct Cost {
  double operations = 0;  // Two for a multiply-add, and one for each element of another op.
  double bytes = 0;       // Read and written.
  double nodes = 0;
  // The length of the loops that a GPU cannot parallelize, such as accumulation along K. Arithmetic
  // that cannot use tensor cores adds a fraction of a step for each operation.
  double serial_steps = 0;

  // The likely time, with the device to itself and a suitable kernel.
  Seconds TimeOn(DeviceKind device) const;
  // A pessimistic time: the slowest kernels, on their worst shapes, on a shared device.
  Seconds LongestTimeOn(DeviceKind device) const;
};

// A graph's cost as a function of its named dimensions. Like terms are collected, so evaluating it
// takes about as long for eighty layers as for one.
class CostModel {
 public:
  explicit CostModel(const Graph& graph);

  Cost At(Sizes sizes) const;

 private:
  // Its cost is multiplied by each of its factors.
  struct Term {
    Dims factors;
    double operations = 0;
    double bytes = 0;
    double serial_steps = 0;
  };

  void AddNode(const Graph& graph, const v1::Node& node);
  void AddMatmul(const Graph& graph, const v1::Node& node);
  void AddGroupedMatmul(const Graph& graph, const v1::GroupedMatmul& matmul);
  void AddTopK(const Graph& graph, const v1::TopK& top_k);
  void AddSample(const Graph& graph, const v1::Sample& sample);
  void AddAttention(const Graph& graph, const v1::Node& node);
  void Add(const Dims& dims, double operations, double bytes, double serial_steps = 0);

  double nodes_;
  std::vector<Term> terms_;
};

}  // namespace kernelwire
