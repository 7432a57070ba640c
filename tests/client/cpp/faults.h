#pragma once

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "graph/validate/fault.h"

namespace kernelwire::client {

// "ATTRIBUTE_NOT_SET matmul.a" for each fault.
inline std::vector<std::string> ReasonsAndFields(const absl::Status& status) {
  std::vector<std::string> texts;
  for (const Fault& fault : FaultsOf(status)) {
    texts.push_back(absl::StrCat(NameOf(fault.reason), " ", fault.field));
  }
  return texts;
}

}  // namespace kernelwire::client
