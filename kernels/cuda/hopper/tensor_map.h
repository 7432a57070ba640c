#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <array>
#include <cstdint>

namespace kernelwire::cuda::hopper {

// The width of one TMA box, which is that of the widest swizzle.
inline constexpr int kPanelBytes = 128;

// Contiguous rows along up to three axes. It is not empty.
struct RowLayout {
  struct Axis {
    int64_t size = 1;
    int64_t stride_bytes = 0;  // With 0, the size counts as 1.
  };

  const void* data = nullptr;
  int64_t row_bytes = 0;
  std::array<Axis, 3> axes;  // Rows, heads and outer, as Coordinate calls them.
};

// What one TMA instruction copies. In shared memory it is swizzled, and lies as [head][row].
struct Box {
  int rows = 0;
  int bytes = kPanelBytes;  // Or a half or a quarter of that.
};

// Describes a tensor to TMA. Whatever a box holds outside it reads as 0 and is not written.
cudaError_t EncodeTensorMap(const RowLayout& layout, Box box, CUtensorMap* map);

}  // namespace kernelwire::cuda::hopper
