#pragma once

#include <cuda_runtime_api.h>

#include "kernels/common/elementwise/element_space.h"
#include "kernels/common/elementwise/pointwise_program.h"
#include "kernels/cuda/launch_site.h"

namespace kernelwire::cuda {

// Runs any program, an element at a time. An output of a type narrower than a byte must be
// contiguous.
cudaError_t LaunchPointwise(const PointwiseProgram& program, const ElementSpace& space,
                            LaunchSite site);

// The types that LaunchVectorPointwise reads and writes.
constexpr bool IsVectorType(DataType type) {
  return type == DataType::kFloat32 || IsHalf(type) || type == DataType::kBool;
}

// It also reads these.
constexpr bool IsVectorInputType(DataType type) { return IsVectorType(type) || IsOcpFp8(type); }

// Runs a program that computes in float32 on those types, at the speed of memory. A space of more
// than four dimensions or 2^32 elements is passed on to LaunchPointwise.
cudaError_t LaunchVectorPointwise(const PointwiseProgram& program, const ElementSpace& space,
                                  LaunchSite site);

}  // namespace kernelwire::cuda
