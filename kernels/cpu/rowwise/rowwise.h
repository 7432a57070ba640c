#pragma once

#include "kernels/cpu/workers.h"
#include "kernels/rowwise.h"

namespace kernelwire::cpu {

void RunRows(const RowOp& op, Workers& workers);

}  // namespace kernelwire::cpu
