#pragma once

// All of the C++ client, in namespace kernelwire::client. Link with kernelwire_client.

// IWYU pragma: begin_exports
#include "client/cpp/bindings.h"
#include "client/cpp/builder/graph_builder.h"
#include "client/cpp/builder/operation.h"
#include "client/cpp/builder/ops.h"
#include "client/cpp/client.h"
#include "client/cpp/host_tensor.h"
#include "client/cpp/language_model.h"
#include "client/cpp/options.h"
#include "client/cpp/plan.h"
#include "client/cpp/resident_tensor.h"
#include "client/cpp/stream.h"
#include "formats/graphs/graph_file.h"
#include "graph/ir/shape.h"
#include "graph/ir/tensor_descriptor.h"
#include "graph/validate/fault.h"
// IWYU pragma: end_exports
