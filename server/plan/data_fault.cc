#include "server/plan/data_fault.h"

#include <string>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "graph/fault.h"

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
    case IndexKind::kSampling:
      return "sampling parameter";
    default:
      return "index";
  }
}

}  // namespace

absl::Status DescribeFault(const Graph& graph, const DataFault& fault) {
  if (fault.kind == IndexKind::kNone) return absl::OkStatus();
  const std::string expected = fault.min <= fault.max
                                   ? absl::StrCat("expected ", fault.min, " to ", fault.max)
                                   : "none is valid at these sizes";
  return Refuse(Reason::kIndexOutOfRange, graph.NodeField(fault.node),
                absl::StrCat(graph.NodeLabel(fault.node), ": ", NameOf(fault.kind), " ",
                             fault.value, " is out of range: ", expected));
}

}  // namespace kernelwire
