#pragma once

#include "kernels/common/matmul.h"
#include "kernels/cpu/workers.h"

namespace kernelwire::cpu {

// Any matmul. Each thread takes tiles of c, and needs memory for one tile of each operand.
void Matmul(const MatmulArgs& args, Workers& workers);

}  // namespace kernelwire::cpu
