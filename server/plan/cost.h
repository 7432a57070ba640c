#pragma once

#include <chrono>
#include <vector>

#include "graph/ir/dim.h"
#include "graph/ir/graph.h"
#include "server/device/device_info.h"

namespace kernelwire {

using Seconds = std::chrono::duration<double>;

// What a call asks of the device, judged by its sizes alone: lengths in tensor data count as full,
// and nothing as fused. Doubles, because valid sizes multiply to more than an integer holds.
struct Cost {
  double operations = 0;  // Two for a multiply-add, and one for each element of another op.
  double bytes = 0;       // That its ops read and write.
  double nodes = 0;
  // The steps of its longest loops that a GPU cannot spread out, such as a sum along K, counting
  // arithmetic that tensor cores cannot do as a part of one.
  double serial_steps = 0;

  // Roughly, with the device to itself and a kernel that suits it.
  Seconds TimeOn(DeviceKind device) const;
  // With the slowest kernels, on their worst shapes, and sharing the device.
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
  void AddSample(const Graph& graph, const v1::Sample& sample);
  void AddAttention(const Graph& graph, const v1::Node& node);
  void Add(const Dims& dims, double operations, double bytes, double serial_steps = 0);

  double nodes_;
  std::vector<Term> terms_;
};

}  // namespace kernelwire
