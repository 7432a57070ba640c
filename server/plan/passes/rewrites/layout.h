#pragma once

#include <optional>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/types/span.h"
#include "graph/ir/dim.h"
#include "server/plan/ir/value.h"

namespace kernelwire::rewrites {

// Where the elements of a series of views lie in the value that they start from. Unlike a Value, it
// can give one axis several strides, and so survives a reshape that would copy. Two KV heads that
// are each repeated four times are the axis {{2, head_dim}, {4, 0}}.
struct Layout {
  struct Extent {
    Dim size;  // Never 1.
    Dim stride;

    friend bool operator==(const Extent& a, const Extent& b) = default;
  };
  using Axis = absl::InlinedVector<Extent, 1>;  // Outermost first.

  static Layout Of(ValueId id, const Value& value);

  int rank() const { return static_cast<int>(axes.size()); }
  Dims dims() const;
  // Whether one stride for each axis expresses it.
  bool IsStrided() const;
  // Whether all the elements along `axis` are the same one.
  bool Repeats(int axis) const;

  Layout Transposed(absl::Span<const int> permutation) const;
  Layout Swapped(int axis, int other) const;
  // Repeats each element until it has `dims`, as a broadcast and a matmul's batch do.
  Layout Stretched(const Dims& dims) const;
  // Gives size 1 to the axes that only repeat.
  Layout Compacted() const;
  // These give nothing if the result would cut across an extent.
  std::optional<Layout> Reshaped(const Dims& dims) const;
  std::optional<Layout> Sliced(int axis, const Dim& begin, const Dim& count,
                               const Dim& step = 1) const;

  friend bool operator==(const Layout& a, const Layout& b) = default;

  ValueId base = 0;
  Dim offset;  // In elements.
  std::vector<Axis> axes;
};

}  // namespace kernelwire::rewrites
