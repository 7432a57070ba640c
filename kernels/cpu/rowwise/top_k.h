#pragma once

#include "kernels/common/rowwise/top_k.h"
#include "kernels/cpu/workers.h"

namespace kernelwire::cpu {

// Takes at most length * log(k) steps for a row, and k elements of scratch.
void TopK(const TopKArgs& args, Workers& workers);

}  // namespace kernelwire::cpu
