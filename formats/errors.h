#pragma once

#include <string_view>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"

namespace kernelwire {

template <typename... Parts>
absl::Status Invalid(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

// Says which file or tensor an error is about.
inline absl::Status About(std::string_view subject, const absl::Status& error) {
  return {error.code(), absl::StrCat(subject, ": ", error.message())};
}

}  // namespace kernelwire
