#pragma once

#include "google/protobuf/message.h"
#include "graph/validate/fault_list.h"

namespace kernelwire {

// Finds what Protobuf's parser lets through but this version cannot honour: unknown fields, and
// numbers outside their enum. Only for messages that cannot contain themselves.
void CheckSchema(const google::protobuf::Message& message, FaultList& faults);

}  // namespace kernelwire
