#pragma once

#include <cstdint>
#include <optional>

#include "base/data_type.h"
#include "graph/ir/dim.h"

namespace kernelwire {

// Numbers a graph's tensors from 0.
using TensorId = int32_t;

// Sequences laid end to end along the first dimension: sequence i starts at element offsets[i] *
// multiplier.
struct Ragged {
  TensorId offsets = 0;
  int64_t multiplier = 1;

  friend bool operator==(const Ragged& a, const Ragged& b) = default;
};

// A tensor of a validated graph, without its name and uid.
struct TensorInfo {
  DataType type = DataType::kUnset;
  Dims dims;
  Dims strides;  // In elements. Contiguous row-major unless has_declared_strides.
  bool has_declared_strides = false;
  bool is_virtual = false;
  int64_t alignment_bytes = 16;

  // A by-value scalar's constant or default, as the bits of one element of `type`.
  std::optional<uint64_t> value_code;
  bool is_runtime_value = false;

  std::optional<Ragged> ragged;

  // For the output of an updating op: the graph input whose storage it is.
  std::optional<TensorId> storage;
  // For a graph input: some node writes into it, so it must be bound to a resident tensor.
  bool is_updated = false;

  // For the output of a slice: where it begins in each dimension of the input.
  Dims slice_begins;
};

}  // namespace kernelwire
