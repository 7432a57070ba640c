#pragma once

// Abseil's own StatusIs needs a library that conda-forge does not build. Its IsOk does not.

#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "gmock/gmock.h"

namespace kernelwire {

inline const absl::Status& StatusOf(const absl::Status& status) { return status; }

template <typename T>
const absl::Status& StatusOf(const absl::StatusOr<T>& result) {
  return result.status();
}

// Matches an absl::Status or an absl::StatusOr.
inline auto StatusIs(absl::StatusCode code,
                     const testing::Matcher<std::string>& message = testing::_) {
  const auto code_of = [](const auto& result) { return StatusOf(result).code(); };
  const auto message_of = [](const auto& result) {
    return std::string(StatusOf(result).message());
  };
  return testing::AllOf(testing::ResultOf("code", code_of, code),
                        testing::ResultOf("message", message_of, message));
}

}  // namespace kernelwire
