#pragma once

#include "graph/ir/host_tensor.h"

namespace kernelwire::client {

using kernelwire::HostTensor;

}  // namespace kernelwire::client
