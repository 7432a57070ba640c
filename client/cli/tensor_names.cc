#include "client/cli/tensor_names.h"

#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <system_error>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "formats/errors.h"
#include "graph/validate/fault.h"

namespace kernelwire::cli {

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

}  // namespace kernelwire::cli
