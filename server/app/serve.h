#pragma once

#include "server/device/device.h"

namespace kernelwire {

// The whole of kernelwire-server, from its command line to its exit status. It runs on `device`, or
// if that is null on the one that the flags name.
int Serve(int argc, char** argv, Device* device = nullptr);

}  // namespace kernelwire
