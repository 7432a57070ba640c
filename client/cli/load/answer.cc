#include "client/cli/load/answer.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "formats/errors.h"
#include "graph/ir/data_type.h"

namespace kernelwire::cli::load {
namespace {

HostTensor ToHost(const v1::TensorData& data) {
  return {FromProto(data.data_type()), {data.dims().begin(), data.dims().end()}, data.raw()};
}

absl::Status Compare(const HostTensor& actual, const HostTensor& expected, double tolerance) {
  if (actual == expected) return absl::OkStatus();
  if (actual.type != expected.type || actual.dims != expected.dims ||
      actual.bytes.size() != expected.bytes.size()) {
    return Invalid("it is ", actual.type, " [", absl::StrJoin(actual.dims, ", "), "], not ",
                   expected.type, " [", absl::StrJoin(expected.dims, ", "), "]");
  }
  const std::vector<double> got = actual.ToNumbers();
  const std::vector<double> wanted = expected.ToNumbers();
  double allowed = 0;
  for (const double number : wanted) {
    if (!IsFloat(expected.type) || !std::isfinite(number)) continue;
    allowed = std::max(allowed, tolerance * std::abs(number));
  }
  for (size_t i = 0; i < got.size(); ++i) {
    if (got[i] == wanted[i] || std::abs(got[i] - wanted[i]) <= allowed) continue;
    if (std::isnan(got[i]) && std::isnan(wanted[i])) continue;
    return Invalid(absl::StrFormat("element %d is %.9g, not %.9g", i, got[i], wanted[i]));
  }
  if (expected.type == DataType::kInt64) return Invalid("an element differs beyond its 53rd bit");
  return absl::OkStatus();
}

}  // namespace

Answer::Answer(const v1::ExecuteResponse& response) {
  for (const auto& output : response.outputs()) outputs_[output.uid()] = ToHost(output.data());
}

bool Answer::Replace(int64_t uid, HostTensor tensor) {
  if (!outputs_.contains(uid)) return false;
  outputs_[uid] = std::move(tensor);
  return true;
}

absl::Status Answer::Check(const v1::ExecuteResponse& response, double tolerance) const {
  if (response.outputs_size() != std::ssize(outputs_)) {
    return Invalid("there are ", response.outputs_size(), " outputs, not ", outputs_.size());
  }
  for (const auto& output : response.outputs()) {
    const auto expected = outputs_.find(output.uid());
    const absl::Status status = expected == outputs_.end()
                                    ? Invalid("it was not asked for")
                                    : Compare(ToHost(output.data()), expected->second, tolerance);
    if (status.ok()) continue;
    return About("output " + (output.name().empty() ? absl::StrCat(output.uid()) : output.name()),
                 status);
  }
  return absl::OkStatus();
}

}  // namespace kernelwire::cli::load
