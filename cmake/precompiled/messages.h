#pragma once

#include "basics.h"
#include "kernelwire/v1/service.pb.h"
