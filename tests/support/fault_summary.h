#pragma once

#include <string>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "graph/validate/fault.h"

namespace kernelwire {

// "INVALID_VALUE tensors[0].dims[1]; ...", for every fault in order. Empty if there are none.
inline std::string FaultSummary(const absl::Status& status) {
  return absl::StrJoin(FaultsOf(status), "; ", [](std::string* text, const Fault& fault) {
    absl::StrAppend(text, NameOf(fault.reason), " ", fault.field);
  });
}

}  // namespace kernelwire
