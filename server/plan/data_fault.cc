#include "server/plan/data_fault.h"

#include <string>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "graph/validate/fault.h"

namespace kernelwire {
namespace {

std::string_view NameOf(IndexKind kind) {
  switch (kind) {
    case IndexKind::kPosition:
      return "position";
    case IndexKind::kPage:
      return "page number";
    case IndexKind::kLength:
      return "length";
    case IndexKind::kOffset:
      return "ragged offset";
    default:
      return "index";
  }
}

std::string Describe(const DataFault& fault) {
  if (fault.kind == IndexKind::kSampling) {
    return absl::StrCat("a sampling parameter of row ", fault.value,
                        " is out of range: expected a finite temperature of at least 0, a top_k "
                        "of at least 0, and a top_p and a min_p from 0 to 1");
  }
  return absl::StrCat(NameOf(fault.kind), " ", fault.value, " is out of range: ",
                      fault.min <= fault.max
                          ? absl::StrCat("expected ", fault.min, " to ", fault.max)
                          : "none is valid at these sizes");
}

}  // namespace

absl::Status DescribeFault(const Graph& graph, const DataFault& fault) {
  if (fault.kind == IndexKind::kNone) return absl::OkStatus();
  return Refuse(Reason::kIndexOutOfRange, graph.NodeField(fault.node),
                absl::StrCat(graph.NodeLabel(fault.node), ": ", Describe(fault)));
}

}  // namespace kernelwire
