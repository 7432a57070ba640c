#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/strings/cord.h"
#include "base/data_type.h"

namespace kernelwire {

// A tensor in this process's memory. Copies share their bytes.
struct HostTensor {
  // Casts each number to `type`.
  static HostTensor FromNumbers(DataType type, std::vector<int64_t> dims,
                                const std::vector<double>& numbers);

  // The elements in the order in which they are stored.
  std::vector<double> ToNumbers() const;

  DataType type = DataType::kUnset;
  std::vector<int64_t> dims;
  // Row-major, unless the graph gives the tensor strides. absl::MakeCordFromExternal lends memory
  // without a copy.
  absl::Cord bytes;

  friend bool operator==(const HostTensor& a, const HostTensor& b) = default;
};

}  // namespace kernelwire
