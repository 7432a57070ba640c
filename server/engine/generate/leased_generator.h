#pragma once

#include "kernelwire/v1/service.pb.h"
#include "server/engine/generate/generator.h"
#include "server/engine/tensors/tensor_store.h"

namespace kernelwire {

// Serves a BindRequest that has `generation`: makes a language model whose weights and cache belong
// to the request's lease. It compiles on the calling thread, and then allocates without blocking.
void BindGenerator(const Generator::Context& context, TensorStore& tensors, const Limits& limits,
                   const Caller& caller, const v1::BindRequest& request,
                   Done<v1::BindResponse> done);

}  // namespace kernelwire
