#include "client/cli/print.h"

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "google/protobuf/json/json.h"
#include "graph/ir/data_type.h"

namespace kernelwire::cli {

void PrintTensor(std::string_view role, const v1::Tensor& tensor) {
  std::vector<std::string> dims;
  for (int i = 0; i < tensor.dims_size(); ++i) {
    const bool is_named = i < tensor.dim_names_size() && !tensor.dim_names(i).empty();
    dims.push_back(absl::StrCat(is_named ? tensor.dim_names(i) + "<=" : "", tensor.dims(i)));
  }
  absl::PrintF("%-7s%s: %v [%s]\n", tensor.is_runtime_value() ? "scalar" : role,
               tensor.name().empty() ? absl::StrCat("uid ", tensor.uid()) : tensor.name(),
               FromProto(tensor.data_type()), absl::StrJoin(dims, ", "));
}

absl::Status PrintJson(const google::protobuf::Message& message) {
  google::protobuf::json::PrintOptions options;
  options.add_whitespace = true;
  options.always_print_fields_with_no_presence = true;
  options.preserve_proto_field_names = true;
  std::string json;
  ABSL_RETURN_IF_ERROR(google::protobuf::json::MessageToJsonString(message, &json, options));
  absl::PrintF("%s", json);
  return absl::OkStatus();
}

}  // namespace kernelwire::cli
