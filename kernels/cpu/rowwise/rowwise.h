#pragma once

#include "kernels/common/rowwise/row_op.h"
#include "kernels/cpu/workers.h"

namespace kernelwire::cpu {

void RunRows(const RowOp& op, Workers& workers);

}  // namespace kernelwire::cpu
