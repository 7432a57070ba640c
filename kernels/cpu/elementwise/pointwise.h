#pragma once

#include "kernels/common/elementwise/element_space.h"
#include "kernels/common/elementwise/pointwise_program.h"
#include "kernels/cpu/workers.h"

namespace kernelwire::cpu {

// An output whose elements are narrower than a byte must be contiguous.
void Pointwise(const PointwiseProgram& program, const ElementSpace& space, Workers& workers);

// Copies the bits of the one input, whose type is the output's and fills whole bytes.
void Copy(const ElementSpace& space, Workers& workers);

}  // namespace kernelwire::cpu
