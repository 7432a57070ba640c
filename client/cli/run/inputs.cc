#include "client/cli/run/inputs.h"

#include <cstdint>
#include <cstdio>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "client/cli/signature.h"
#include "formats/errors.h"
#include "formats/tensors/arrays.h"
#include "formats/tensors/files.h"
#include "formats/tensors/npy.h"
#include "formats/tensors/safetensors.h"
#include "graph/ir/data_type.h"
#include "graph/validate/fault.h"
#include "graph/validate/topology.h"

namespace kernelwire::cli {
namespace {

absl::StatusOr<HostTensor> ParseScalar(std::string_view text, DataType type) {
  if (IsFloat(type)) {
    double value = 0;
    if (!absl::SimpleAtod(text, &value)) return Invalid(Quoted(text), " is not a number");
    return Convert(HostTensor::FromNumbers(DataType::kFloat64, {1}, {value}), type);
  }
  if (type == DataType::kBool) {
    bool value = false;
    if (!absl::SimpleAtob(text, &value)) return Invalid(Quoted(text), " is not true or false");
    return HostTensor::FromNumbers(type, {1}, {value ? 1.0 : 0.0});
  }
  int64_t value = 0;
  if (!absl::SimpleAtoi(text, &value)) return Invalid(Quoted(text), " is not a 64-bit integer");
  const std::string_view bytes(reinterpret_cast<const char*>(&value), sizeof(value));
  return Convert(HostTensor{DataType::kInt64, {1}, absl::Cord(bytes)}, type);
}

class InputReader {
 public:
  // `role` is what messages call one of the `tensors`.
  InputReader(const Signature& signature, std::span<const TensorId> tensors, std::string_view role,
              bool convert)
      : signature_(signature), role_(role), convert_(convert) {
    for (const TensorId input : tensors) {
      const v1::Tensor& descriptor = signature.descriptor(input);
      if (descriptor.is_runtime_value()) scalars_.push_back(input);
      if (descriptor.is_runtime_value() || !descriptor.has_value()) settable_.push_back(input);
    }
  }

  absl::Status ReadScalar(std::string_view name, std::string_view text) {
    const std::optional<TensorId> input = FindAmong(signature_, scalars_, name);
    if (!input) return Invalid("the graph's run-time values are: ", NamesOf(signature_, scalars_));
    ABSL_ASSIGN_OR_RETURN(HostTensor value, ParseScalar(text, TypeOf(*input)));
    return Add(*input, {std::move(value)});
  }

  absl::Status ReadFile(std::string_view argument) {
    ABSL_ASSIGN_OR_RETURN(const NamedFile file, ParseNamedFile(signature_, settable_, argument));
    ABSL_ASSIGN_OR_RETURN(const FileRange bytes, FileRange::Open(file.path));
    const absl::Status status = ReadContent(file, bytes);
    return status.ok() ? status : About(file.path.string(), status);
  }

  std::map<TensorId, HostTensor> Finish() && { return std::move(inputs_); }

 private:
  DataType TypeOf(TensorId input) const {
    return FromProto(signature_.descriptor(input).data_type());
  }

  absl::Status ReadContent(const NamedFile& file, const FileRange& bytes) {
    ABSL_ASSIGN_OR_RETURN(const absl::Cord start, bytes.Slice(0, 64).Read());
    if (start.StartsWith("PK\3\4")) {
      return Invalid("it is a zip archive, like .npz and .pt; save it as .npy or .safetensors");
    }
    if (start.StartsWith("version https://git-lfs")) {
      return Invalid("it is a Git LFS pointer; fetch the file with `git lfs pull`");
    }
    const bool is_npy = IsNpy(start) || file.path.extension() == ".npy";
    return is_npy ? ReadNpy(file, bytes) : ReadSafetensors(file, bytes);
  }

  absl::Status ReadNpy(const NamedFile& file, const FileRange& range) {
    ABSL_ASSIGN_OR_RETURN(const absl::Cord bytes, range.Read());
    ABSL_ASSIGN_OR_RETURN(FileTensor tensor, ParseNpy(bytes));
    const std::optional<TensorId> input =
        file.tensor ? file.tensor : FindAmong(signature_, settable_, file.path.stem().string());
    if (!input)
      return Invalid("write NAME= before it, with one of ", NamesOf(signature_, settable_));
    return Add(*input, std::move(tensor));
  }

  absl::Status ReadSafetensors(const NamedFile& file, const FileRange& bytes) {
    ABSL_ASSIGN_OR_RETURN(const auto tensors, ParseSafetensors(bytes, ExtraIntegers::kAccept));
    const std::vector<TensorId> wanted = file.tensor ? std::vector{*file.tensor} : settable_;
    const size_t count_before = inputs_.size();
    for (const TensorId input : wanted) {
      const bool takes_sole_tensor = file.tensor && tensors.size() == 1;
      const auto found =
          takes_sole_tensor ? tensors.begin() : tensors.find(NameOf(signature_, input));
      if (found == tensors.end()) continue;
      ABSL_RETURN_IF_ERROR(found->second.status());
      ABSL_ASSIGN_OR_RETURN(HostTensor tensor, found->second->Read());
      ABSL_RETURN_IF_ERROR(Add(input, {std::move(tensor), found->second->extra}));
    }
    if (inputs_.size() > count_before) return absl::OkStatus();
    return Invalid("none of its ", tensors.size(), " tensors is named ",
                   NamesOf(signature_, wanted));
  }

  absl::Status Add(TensorId input, FileTensor stored) {
    const std::string subject = absl::StrCat(role_, " ", LabelOf(signature_.descriptor(input)));
    if (inputs_.contains(input)) return Invalid(subject, " is given twice");
    HostTensor& tensor = stored.tensor;
    if (tensor.dims.empty()) tensor.dims = {1};

    if (const DataType type = TypeOf(input); stored.extra != nullptr || tensor.type != type) {
      const std::string found =
          stored.extra != nullptr ? std::string(stored.extra->name) : absl::StrCat(tensor.type);
      // No graph could have the file's type, and between integers nothing is rounded.
      const bool is_implied = stored.extra != nullptr && !IsFloat(type);
      if (!convert_ && !is_implied) {
        return Invalid(subject, " is ", type, " in the graph, but ", found,
                       " in the file; pass --convert to convert it");
      }
      absl::StatusOr<HostTensor> converted = Convert(stored, type);
      if (!converted.ok()) return About(subject, converted.status());
      absl::FPrintF(stderr, "kernelwire: converted %s from %s to %v\n", subject, found, type);
      tensor = *std::move(converted);
    }
    inputs_.emplace(input, std::move(tensor));
    return absl::OkStatus();
  }

  const Signature& signature_;
  const std::string_view role_;
  const bool convert_;
  std::vector<TensorId> settable_;  // The inputs that are not constants.
  std::vector<TensorId> scalars_;   // The run-time values among them.
  std::map<TensorId, HostTensor> inputs_;
};

}  // namespace

absl::StatusOr<std::map<TensorId, HostTensor>> ReadGivenInputs(const Signature& signature,
                                                               const Arguments& arguments) {
  InputReader reader(signature, signature.inputs(), "input", arguments.convert);
  for (const auto& [name, text] : arguments.scalars) {
    const absl::Status status = reader.ReadScalar(name, text);
    if (!status.ok()) return About(absl::StrCat("--scalar ", name), status);
  }
  for (const std::string& argument : arguments.inputs) {
    ABSL_RETURN_IF_ERROR(reader.ReadFile(argument));
  }
  return std::move(reader).Finish();
}

absl::StatusOr<std::map<TensorId, HostTensor>> ReadInputs(const Signature& signature,
                                                          const Arguments& arguments) {
  ABSL_ASSIGN_OR_RETURN(auto inputs, ReadGivenInputs(signature, arguments));
  std::vector<TensorId> missing;
  for (const TensorId input : signature.inputs()) {
    if (!inputs.contains(input) && !signature.descriptor(input).has_value())
      missing.push_back(input);
  }
  if (missing.empty()) return inputs;
  return Invalid("no --input or --scalar gives ", NamesOf(signature, missing));
}

absl::StatusOr<std::map<TensorId, HostTensor>> ReadExpectedOutputs(const Signature& signature,
                                                                   const Arguments& arguments) {
  InputReader reader(signature, signature.outputs(), "output", arguments.convert);
  for (const std::string& argument : arguments.load.expected) {
    ABSL_RETURN_IF_ERROR(reader.ReadFile(argument));
  }
  return std::move(reader).Finish();
}

}  // namespace kernelwire::cli
