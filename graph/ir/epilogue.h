#pragma once

#include <optional>

#include "base/epilogue.h"
#include "kernelwire/v1/ops.pb.h"

namespace kernelwire {

// The epilogue that stands for `pointwise` (null: none) after a matmul, with or without a bias in
// between, or nothing if no epilogue does.
std::optional<Epilogue> EpilogueFor(const v1::Pointwise* pointwise, bool has_bias);

}  // namespace kernelwire
