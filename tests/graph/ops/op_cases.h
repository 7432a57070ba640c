#pragma once

#include <ostream>
#include <string_view>
#include <vector>

#include "kernelwire/v1/graph.pb.h"

namespace kernelwire {

// A graph of one node, with float32 defaults, and what validation makes of it.
struct OpCase {
  // In text format, where an enum's value needs no prefix. Uids from 90 on are outputs. The
  // fuzzer's seeds have several nodes, separated by "|", and lower uids for their virtual results.
  std::string_view node;
  // Uids 1, 2, ..., separated by ";". Each is an optional type, the dims, and any further fields:
  // "int32[n+1] alignment: 4". Every name's maximum is 16. One that starts with "=" instead holds
  // further fields of uid 90.
  std::string_view tensors;
  // The outputs, as "float32 [n, 8], ...", or the faults, as "SHAPE_MISMATCH b; ...".
  std::string_view outcome;
  // If given, each field here has this value in the resolved node.
  std::string_view resolved;

  v1::Graph ToProto() const;
  v1::Node ResolvedFields() const;

  friend std::ostream& operator<<(std::ostream& stream, const OpCase& op) {
    return stream << op.node << " over " << op.tensors;
  }
};

std::vector<OpCase> OpCases();

}  // namespace kernelwire
