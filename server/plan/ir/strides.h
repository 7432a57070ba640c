#pragma once

// Arithmetic on layouts. Every answer holds at all sizes of the named dimensions.

#include <cstdint>
#include <optional>

#include "base/data_type.h"
#include "graph/ir/dim.h"
#include "server/plan/ir/value.h"

namespace kernelwire {

// Whether `count` elements of `type` take up a multiple of `bytes`.
bool FillsMultipleOf(int64_t bytes, DataType type, const Dim& count);

// Whether `strides` are equivalent to those of `value`: they address the same elements.
bool HasStrides(const Value& value, const Dims& strides);

// The strides under which `dims` hold the elements of `value` in row-major order, if there are any.
std::optional<Dims> ReshapedStrides(const Value& value, const Dims& dims);

// The strides that repeat `value` over `dims`.
Dims BroadcastStrides(const Value& value, const Dims& dims);

// The number of rows in `value`, where a row spans its last `row_axes` dimensions.
Dim RowCount(const Value& value, int row_axes = 1);
Dim RowLength(const Value& value, int row_axes = 1);
// The stride between those rows, if each is contiguous and they are evenly spaced. 0 for one row.
std::optional<Dim> RowStride(const Value& value, int row_axes = 1);

// A type of whole bytes that holds every number of `type`.
DataType ByteAddressable(DataType type);

}  // namespace kernelwire
