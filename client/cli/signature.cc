#include "client/cli/signature.h"

#include <algorithm>
#include <cstdint>
#include <functional>
#include <system_error>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "formats/errors.h"
#include "formats/tensors/arrays.h"
#include "graph/validate/fault.h"
#include "graph/validate/topology.h"

namespace kernelwire::cli {

Signature::Signature(const Graph& graph)
    : inputs_(graph.inputs().begin(), graph.inputs().end()),
      outputs_(graph.outputs().begin(), graph.outputs().end()) {
  for (const TensorId input : inputs_) {
    descriptors_[input] = graph.descriptor(input);
    if (graph.tensors()[input].is_updated) updated_.push_back(input);
  }
  for (const TensorId output : outputs_) descriptors_[output] = graph.descriptor(output);
}

Signature::Signature(const v1::CompileResponse& compiled) {
  const auto add = [this](const v1::Tensor& descriptor, std::vector<TensorId>& ids) {
    ids.push_back(static_cast<TensorId>(descriptors_.size()));
    descriptors_[ids.back()] = descriptor;
  };
  for (const v1::Tensor& input : compiled.inputs()) add(input, inputs_);
  for (const v1::Tensor& output : compiled.outputs()) add(output, outputs_);
}

std::string NameOf(const Signature& signature, TensorId tensor) {
  const v1::Tensor& descriptor = signature.descriptor(tensor);
  return descriptor.name().empty() ? absl::StrCat(descriptor.uid()) : descriptor.name();
}

std::string NamesOf(const Signature& signature, std::span<const TensorId> tensors) {
  if (tensors.empty()) return "none";
  return absl::StrJoin(tensors, ", ", [&](std::string* text, TensorId tensor) {
    *text += NameOf(signature, tensor);
  });
}

std::optional<TensorId> FindAmong(const Signature& signature, std::span<const TensorId> tensors,
                                  std::string_view name) {
  for (const TensorId tensor : tensors) {
    if (!name.empty() && signature.descriptor(tensor).name() == name) return tensor;
  }
  if (int64_t uid = 0; absl::SimpleAtoi(name, &uid)) {
    for (const TensorId tensor : tensors) {
      if (signature.descriptor(tensor).uid() == uid) return tensor;
    }
  }
  return std::nullopt;
}

absl::StatusOr<NamedFile> ParseNamedFile(const Signature& signature,
                                         std::span<const TensorId> tensors,
                                         std::string_view argument) {
  const size_t equals = argument.find('=');
  if (equals == std::string_view::npos) return NamedFile{.path = argument};
  const std::string_view name = argument.substr(0, equals);
  if (const std::optional<TensorId> tensor = FindAmong(signature, tensors, name)) {
    return NamedFile{tensor, argument.substr(equals + 1)};
  }
  const std::filesystem::path path = argument;
  if (std::error_code error; exists(path, error) || is_directory(path.parent_path(), error)) {
    return NamedFile{.path = path};
  }
  return Invalid(argument, ": ", Quoted(name), " is not one of ", NamesOf(signature, tensors));
}

absl::StatusOr<HostTensor> LayOut(HostTensor tensor, const v1::Tensor& descriptor) {
  if (descriptor.strides().empty()) return tensor;
  if (std::ssize(tensor.dims) != descriptor.strides_size() ||
      !std::ranges::equal(tensor.dims, descriptor.dims(), std::less_equal())) {
    return Invalid(LabelOf(descriptor), " is at most [", absl::StrJoin(descriptor.dims(), ", "),
                   "], but its file has [", absl::StrJoin(tensor.dims, ", "), "]");
  }
  const absl::StatusOr<absl::Cord> bytes = ToStrided(tensor, descriptor.strides());
  if (!bytes.ok()) return About(LabelOf(descriptor), bytes.status());
  tensor.bytes = *bytes;
  return tensor;
}

}  // namespace kernelwire::cli
