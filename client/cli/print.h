#pragma once

#include <string_view>

#include "absl/status/status.h"
#include "google/protobuf/message.h"
#include "kernelwire/v1/tensor.pb.h"

namespace kernelwire::cli {

// Prints a line such as `input  x: float16 [tokens<=512, 8]`, where "input" is the role.
void PrintTensor(std::string_view role, const v1::Tensor& tensor);

absl::Status PrintJson(const google::protobuf::Message& message);

}  // namespace kernelwire::cli
