#include <array>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "graph/ir/dim_parser.h"
#include "graph/ir/operands.h"
#include "tests/graph/ops/op_cases.h"
#include "tests/support/parse_graph.h"

namespace kernelwire {
namespace {

std::string WithEnumPrefixes(std::string_view text) {
  const std::string mode = text.starts_with("reduce") ? "REDUCE" : "POINTWISE";
  return absl::StrReplaceAll(text, {{"mode: ", absl::StrCat("mode: ", mode, "_MODE_")},
                                    {"data_type: ", "data_type: DATA_TYPE_"}});
}

v1::Tensor ParseInput(std::string_view spec) {
  const size_t open = spec.find('[');
  const size_t close = spec.find(']');
  std::string fields(spec.substr(close + 1));
  if (open > 0)
    absl::StrAppend(&fields, " data_type: ", absl::AsciiStrToUpper(spec.substr(0, open)));
  auto tensor = ParseText<v1::Tensor>(WithEnumPrefixes(fields));
  for (const std::string_view text : absl::StrSplit(spec.substr(open + 1, close - open - 1), ',')) {
    const Dim dim = ParseDim(text, [](std::string_view) { return std::optional(0); }).value();
    tensor.add_dims(dim.Evaluate(std::array<int64_t, 1>{16}));
    tensor.add_dim_names(dim.constant() ? "" : text);
  }
  return tensor;
}

}  // namespace

v1::Graph OpCase::ToProto() const {
  v1::Graph graph = ParseGraphProto("");
  for (const std::string_view text : absl::StrSplit(node, '|')) {
    *graph.add_nodes() = ParseText<v1::Node>(WithEnumPrefixes(absl::StripAsciiWhitespace(text)));
  }
  std::string_view output_fields;
  for (std::string_view spec : absl::StrSplit(tensors, ';', absl::SkipEmpty())) {
    spec = absl::StripAsciiWhitespace(spec);
    if (spec.starts_with('=')) {
      output_fields = spec.substr(1);
      continue;
    }
    v1::Tensor& tensor = *graph.add_tensors() = ParseInput(spec);
    tensor.set_uid(graph.tensors_size());
  }
  for (const v1::Node& producer : graph.nodes()) {
    for (const Operand& operand : OperandsOf(producer)) {
      if (!operand.is_output()) continue;
      v1::Tensor& tensor = *graph.add_tensors();
      if (operand.tensor == 90) tensor = ParseText<v1::Tensor>(WithEnumPrefixes(output_fields));
      tensor.set_uid(operand.tensor);
      tensor.set_is_virtual(tensor.is_virtual() || operand.tensor < 90);
    }
  }
  return graph;
}

v1::Node OpCase::ResolvedFields() const { return ParseText<v1::Node>(WithEnumPrefixes(resolved)); }

}  // namespace kernelwire
