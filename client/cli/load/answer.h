#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "absl/status/status.h"
#include "graph/ir/host_tensor.h"
#include "kernelwire/v1/service.pb.h"

namespace kernelwire::cli::load {

// The inline outputs that a call should return.
class Answer {
 public:
  Answer() = default;
  explicit Answer(const v1::ExecuteResponse& response);

  // `tensor` is laid out as on the wire. Returns whether the answer has that output.
  bool Replace(int64_t uid, HostTensor tensor);
  bool empty() const { return outputs_.empty(); }

  // A float may be off by `tolerance` times the largest finite magnitude in its tensor. All else
  // must be equal. The error says where the first difference is.
  absl::Status Check(const v1::ExecuteResponse& response, double tolerance) const;

 private:
  std::map<int64_t, HostTensor> outputs_;  // By uid.
};

}  // namespace kernelwire::cli::load
