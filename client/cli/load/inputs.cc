#include "client/cli/load/inputs.h"

#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "base/element.h"
#include "client/cli/run/inputs.h"
#include "client/cli/signature.h"
#include "formats/errors.h"
#include "formats/tensors/arrays.h"
#include "graph/ir/data_type.h"
#include "graph/ir/dim_parser.h"
#include "graph/validate/fault.h"
#include "graph/validate/topology.h"

namespace kernelwire::cli::load {

absl::StatusOr<Inputs> Inputs::Read(const Signature& signature, const Arguments& arguments) {
  Inputs inputs(signature);
  ABSL_ASSIGN_OR_RETURN(inputs.given_, ReadGivenInputs(signature, arguments));
  inputs.SettleSizes(arguments.sizes);

  std::vector<TensorId> open;
  for (const TensorId input : signature.inputs()) {
    const v1::Tensor& descriptor = signature.descriptor(input);
    const bool is_constant = descriptor.has_value() && !descriptor.is_runtime_value();
    if (!is_constant && !inputs.given_.contains(input)) open.push_back(input);
  }
  for (const auto& [name, text] : arguments.load.ranges) {
    const std::optional<TensorId> input = FindAmong(signature, open, name);
    if (!input) {
      return Invalid("--range ", name, ": the inputs without data are: ", NamesOf(signature, open));
    }
    const absl::StatusOr<Range> range =
        inputs.ParseRange(text, FromProto(signature.descriptor(*input).data_type()));
    if (!range.ok()) return About("--range " + name, range.status());
    inputs.ranges_[*input] = *range;
  }
  for (const TensorId input : open) {
    if (inputs.IsRandom(input) || signature.descriptor(input).has_value()) continue;
    ABSL_RETURN_IF_ERROR(inputs.AddDefaultRange(input));
  }
  return inputs;
}

std::vector<TensorId> Inputs::ids() const {
  std::vector<TensorId> ids;
  for (const TensorId input : signature_->inputs()) {
    if (given_.contains(input) || IsRandom(input)) ids.push_back(input);
  }
  return ids;
}

absl::StatusOr<std::vector<int64_t>> Inputs::DimsOf(TensorId tensor) const {
  const v1::Tensor& descriptor = signature_->descriptor(tensor);
  std::vector<int64_t> dims(descriptor.dims().begin(), descriptor.dims().end());
  for (int axis = 0; axis < std::min(descriptor.dim_names_size(), descriptor.dims_size()); ++axis) {
    const std::string& name = descriptor.dim_names(axis);
    if (name.empty()) continue;
    ABSL_ASSIGN_OR_RETURN(dims[axis], Evaluate(name));
    if (dims[axis] < 0 || dims[axis] > descriptor.dims(axis)) {
      return Invalid(name, " is ", dims[axis], ", but ", LabelOf(descriptor), " takes 0 to ",
                     descriptor.dims(axis));
    }
  }
  return dims;
}

absl::StatusOr<HostTensor> Inputs::Make(TensorId input, std::mt19937_64& random) const {
  const v1::Tensor& descriptor = signature_->descriptor(input);
  if (!IsRandom(input)) return LayOut(given_.at(input), descriptor);

  const DataType type = FromProto(descriptor.data_type());
  ABSL_ASSIGN_OR_RETURN(std::vector<int64_t> dims, DimsOf(input));
  ABSL_ASSIGN_OR_RETURN(int64_t size_bytes, ContiguousBytes(type, dims));
  if (!descriptor.strides().empty()) size_bytes = BytesOf(type, SpanOf(dims, descriptor.strides()));
  if (size_bytes > sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE) / 2) {
    return Invalid("input ", LabelOf(descriptor), " would take ", size_bytes,
                   " bytes, over half of this machine's memory");
  }
  std::string bytes(size_bytes, '\0');
  const auto [low, high] = ranges_.at(input);
  const double width = high - low + (IsFloat(type) ? 0 : 1);
  for (int64_t i = 0, count = size_bytes * 8 / BitsOf(type); i < count; ++i) {
    const double step = width * 0x1p-32 * static_cast<uint32_t>(random());
    StoreElement(bytes.data(), type, i, low + (IsFloat(type) ? step : std::floor(step)));
  }
  return HostTensor{type, std::move(dims), absl::Cord(std::move(bytes))};
}

void Inputs::SettleSizes(const std::map<std::string, int64_t>& given_sizes) {
  sizes_.insert(given_sizes.begin(), given_sizes.end());
  unsettled_sizes_ = given_sizes;
  for (const TensorId input : signature_->inputs()) {
    const auto& names = signature_->descriptor(input).dim_names();
    const auto given = given_.find(input);
    for (int axis = 0; axis < names.size(); ++axis) {
      if (given == given_.end()) {
        unsettled_sizes_.erase(names[axis]);
      } else if (!names[axis].empty() && axis < std::ssize(given->second.dims)) {
        sizes_.emplace(names[axis], given->second.dims[axis]);
      }
    }
  }
}

absl::StatusOr<int64_t> Inputs::Evaluate(std::string_view text) const {
  if (const auto found = sizes_.find(text); found != sizes_.end()) return found->second;
  std::vector<int64_t> sizes;
  std::string missing;
  const absl::StatusOr<Dim> dim =
      ParseDim(text, [&](std::string_view name) -> std::optional<SymbolId> {
        const auto found = sizes_.find(name);
        if (found == sizes_.end()) {
          missing = name;
          return std::nullopt;
        }
        sizes.push_back(found->second);
        return static_cast<SymbolId>(sizes.size() - 1);
      });
  if (!missing.empty()) return Invalid("no --size or --input gives the size of ", missing);
  if (!dim.ok()) return About(Quoted(text), dim.status());
  // Dim's own arithmetic notices an overflow, which Dim::Evaluate does not.
  Dim value = dim->constant_term();
  for (const Dim::Term& term : dim->terms()) {
    Dim product = term.coefficient;
    for (const SymbolId symbol : term.symbols) product = product * sizes[symbol];
    value = value + product;
  }
  if (!dim->valid() || !value.valid()) return Invalid(Quoted(text), " overflows");
  return value.constant_term();
}

absl::StatusOr<Inputs::Range> Inputs::ParseRange(std::string_view text, DataType type) const {
  const auto parse = [this](std::string_view bound) -> absl::StatusOr<double> {
    if (double number = 0; absl::SimpleAtod(bound, &number)) return number;
    ABSL_ASSIGN_OR_RETURN(const int64_t size, Evaluate(bound));
    return static_cast<double>(size);
  };
  const size_t colon = text.find(':');
  ABSL_ASSIGN_OR_RETURN(const double low, parse(text.substr(0, colon)));
  ABSL_ASSIGN_OR_RETURN(const double high, parse(text.substr(colon + 1)));  // Or all of it again.
  if (!(low <= high)) return Invalid("nothing lies between ", low, " and ", high);
  ABSL_RETURN_IF_ERROR(
      Convert(HostTensor::FromNumbers(DataType::kFloat64, {2}, {low, high}), type).status());
  return Range{low, high};
}

absl::Status Inputs::AddDefaultRange(TensorId input) {
  const DataType type = FromProto(signature_->descriptor(input).data_type());
  // Most likely it holds indices or lengths, and a guess would fail or make the call trivial.
  if (type == DataType::kInt32 || type == DataType::kInt64) {
    const std::string name = NameOf(*signature_, input);
    return Invalid("input ", name, " is ", type, ": give it with --input or --scalar, or say what ",
                   "it may hold with --range ", name, "=LOW[:HIGH]");
  }
  if (type == DataType::kBool) {
    ranges_[input] = {0, 1};
  } else if (IsInteger(type)) {
    ranges_[input] = {RangeOf(type).lowest, RangeOf(type).highest};
  } else {
    ranges_[input] = {type == DataType::kFp8E8M0 ? 0.5 : -1, 1};
  }
  return absl::OkStatus();
}

}  // namespace kernelwire::cli::load
