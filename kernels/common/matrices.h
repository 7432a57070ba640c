#pragma once

#include <cstdint>

namespace kernelwire {

// A batch of row-major matrices without gaps. An element is a nibble or any number of bytes.
struct Matrices {
  int64_t size_bytes() const { return batch * rows * columns * element_bits / 8; }
  Matrices Transposed() const { return {batch, columns, rows, element_bits}; }

  friend bool operator==(const Matrices& a, const Matrices& b) = default;

  int64_t batch = 1;
  int64_t rows = 1;
  int64_t columns = 1;
  int64_t element_bits = 8;
};

}  // namespace kernelwire
