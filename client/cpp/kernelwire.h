#pragma once

// All of the C++ client, in namespace kernelwire::client. Link with kernelwire_client.

// IWYU pragma: begin_exports
#include "client/cpp/bindings.h"
#include "client/cpp/client.h"
#include "client/cpp/graph_builder.h"
#include "client/cpp/host_tensor.h"
#include "client/cpp/operation.h"
#include "client/cpp/ops.h"
#include "client/cpp/options.h"
#include "client/cpp/plan.h"
#include "client/cpp/resident_tensor.h"
#include "client/cpp/stream.h"
#include "graph/fault.h"
#include "graph/graph_file.h"
#include "graph/shape.h"
#include "graph/tensor_descriptor.h"
// IWYU pragma: end_exports
