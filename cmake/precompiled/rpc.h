#pragma once

#include "grpcpp/grpcpp.h"
#include "kernelwire/v1/service.grpc.pb.h"
#include "messages.h"
