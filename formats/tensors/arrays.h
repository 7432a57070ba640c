#pragma once

// Changes the layout and the type of tensors on the host. Strides are in elements.

#include <cstdint>
#include <span>

#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "base/data_type.h"
#include "formats/tensors/extra_integers.h"
#include "graph/ir/host_tensor.h"

namespace kernelwire {

// A tensor as a file has it.
struct FileTensor {
  HostTensor tensor;
  // If it is set, it is the type of the elements, and the tensor's own is its stand-in.
  const ExtraInteger* extra = nullptr;
};

// The bytes of a contiguous tensor. Fails for dims that no tensor can have.
absl::StatusOr<int64_t> ContiguousBytes(DataType type, std::span<const int64_t> dims);

// The elements from a strided tensor's first to its last.
int64_t SpanOf(std::span<const int64_t> dims, std::span<const int64_t> strides);

// The row-major form of a tensor whose bytes are laid out by `strides`.
HostTensor ToContiguous(const HostTensor& strided, std::span<const int64_t> strides);
// The reverse. Fails if elements that differ would share a place.
absl::StatusOr<absl::Cord> ToStrided(const HostTensor& contiguous,
                                     std::span<const int64_t> strides);

// Rounds to a float type. Fails for a number beyond the type's range, and for one that an integer
// type does not hold exactly.
absl::StatusOr<HostTensor> Convert(const HostTensor& tensor, DataType type);
absl::StatusOr<HostTensor> Convert(const FileTensor& stored, DataType type);

}  // namespace kernelwire
