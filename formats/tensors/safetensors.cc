#include "formats/tensors/safetensors.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <limits>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_join.h"
#include "formats/errors.h"
#include "formats/tensors/arrays.h"
#include "graph/validate/fault.h"
#include "nlohmann/json.hpp"

namespace kernelwire {
namespace {

using Json = nlohmann::json;

// A file is the header's length, the header in JSON, and the tensors' bytes.
constexpr size_t kLengthBytes = sizeof(uint64_t);
constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // The format's own limit.

struct TypeName {
  DataType type;
  std::string_view name;
};

constexpr auto kTypeNames = std::to_array<TypeName>({
    {DataType::kFloat32, "F32"},
    {DataType::kFloat16, "F16"},
    {DataType::kBFloat16, "BF16"},
    {DataType::kFloat64, "F64"},
    {DataType::kUint8, "U8"},
    {DataType::kInt8, "I8"},
    {DataType::kInt32, "I32"},
    {DataType::kInt64, "I64"},
    {DataType::kBool, "BOOL"},
    {DataType::kFp8E4M3, "F8_E4M3"},
    {DataType::kFp8E5M2, "F8_E5M2"},
    {DataType::kFp8E8M0, "F8_E8M0"},
    {DataType::kFp6E2M3, "F6_E2M3"},
    {DataType::kFp6E3M2, "F6_E3M2"},
    {DataType::kFp4E2M1, "F4"},
});

absl::StatusOr<std::vector<int64_t>> ParseSizes(const Json& entry, const char* key) {
  const auto is_size = [](const Json& value) {
    return value.is_number_unsigned() &&
           value.get<uint64_t>() <= uint64_t{std::numeric_limits<int64_t>::max()};
  };
  const auto list = entry.find(key);
  if (list == entry.end() || !list->is_array() ||
      !std::all_of(list->begin(), list->end(), is_size)) {
    return Invalid(key, " should be a list of whole numbers from 0");
  }
  return list->get<std::vector<int64_t>>();
}

absl::StatusOr<StoredTensor> ParseTensor(const Json& entry, const FileRange& data,
                                         ExtraIntegers extras) {
  const auto dtype = entry.find("dtype");
  if (dtype == entry.end() || !dtype->is_string()) return Invalid("dtype should be a string");
  const std::string_view type_name = dtype->get_ref<const std::string&>();
  const auto known = std::ranges::find(kTypeNames, type_name, &TypeName::name);
  const ExtraInteger* extra = FindExtraInteger(&ExtraInteger::safetensors_name, type_name);
  if (known == kTypeNames.end() && (extra == nullptr || extras == ExtraIntegers::kRefuse)) {
    return Invalid("kernelwire has no type ", Quoted(type_name));
  }
  const DataType type = extra == nullptr ? known->type : extra->stand_in;

  ABSL_ASSIGN_OR_RETURN(const std::vector<int64_t> shape, ParseSizes(entry, "shape"));
  ABSL_ASSIGN_OR_RETURN(const int64_t size, ContiguousBytes(type, shape));
  ABSL_ASSIGN_OR_RETURN(const std::vector<int64_t> offsets, ParseSizes(entry, "data_offsets"));
  if (offsets.size() != 2 || offsets[1] - offsets[0] != size) {
    return Invalid("data_offsets should be two numbers ", size, " apart, for ", type_name, " [",
                   absl::StrJoin(shape, ", "), "]");
  }
  if (offsets[1] > data.size_bytes()) {
    return Invalid("its data ends ", offsets[1],
                   " bytes after the header, but the file ends after ", data.size_bytes());
  }
  return StoredTensor{type, shape, data.Slice(offsets[0], size), extra};
}

}  // namespace

absl::StatusOr<HostTensor> StoredTensor::Read() const {
  ABSL_ASSIGN_OR_RETURN(absl::Cord content, bytes.Read());
  return HostTensor{type, dims, std::move(content)};
}

absl::StatusOr<std::map<std::string, absl::StatusOr<StoredTensor>>> ParseSafetensors(
    const FileRange& file, ExtraIntegers extras) {
  ABSL_ASSIGN_OR_RETURN(absl::Cord start, file.Slice(0, kLengthBytes + 1).Read());
  if (start.size() <= kLengthBytes || start[kLengthBytes] != '{') {
    return Invalid("byte 8: a .safetensors file has a JSON header here");
  }
  uint64_t length = 0;
  std::memcpy(&length, start.Flatten().data(), kLengthBytes);
  const FileRange rest = file.Slice(kLengthBytes);
  if (length > std::min<uint64_t>(rest.size_bytes(), kMaxHeaderBytes)) {
    return Invalid("byte 0: a header of ", length, " bytes is too long for this file of ",
                   file.size_bytes());
  }

  const auto header_bytes = static_cast<int64_t>(length);
  ABSL_ASSIGN_OR_RETURN(absl::Cord text, rest.Slice(0, header_bytes).Read());
  Json header;
  try {  // The library tells where a fault is only by an exception.
    header = Json::parse(text.Flatten());
  } catch (const Json::exception& error) {
    return Invalid("the header is not JSON: ", std::string_view(error.what()).substr(0, 200));
  }

  const FileRange data = rest.Slice(header_bytes);
  std::map<std::string, absl::StatusOr<StoredTensor>> tensors;
  for (const auto& [name, entry] : header.items()) {
    if (name == "__metadata__") continue;
    const absl::StatusOr<StoredTensor> tensor = ParseTensor(entry, data, extras);
    tensors.emplace(name, tensor.ok() ? tensor : About("tensor " + Quoted(name), tensor.status()));
  }
  return tensors;
}

bool SafetensorsHas(DataType type) { return !IsSubByte(type); }

absl::Cord SerializeSafetensors(const std::map<std::string, HostTensor>& tensors) {
  Json header = Json::object();
  absl::Cord data;
  for (const int bits : {64, 32, 16, 8}) {  // Widest first, so that every tensor is aligned.
    for (const auto& [name, tensor] : tensors) {
      if (BitsOf(tensor.type) != bits) continue;
      Json& entry = header[name];
      entry["dtype"] = std::ranges::find(kTypeNames, tensor.type, &TypeName::type)->name;
      entry["shape"] = tensor.dims;
      entry["data_offsets"] = {data.size(), data.size() + tensor.bytes.size()};
      data.Append(tensor.bytes);
    }
  }
  std::string text = header.dump(-1, ' ', false, Json::error_handler_t::replace);
  while (text.size() % kLengthBytes != 0) text += ' ';

  const uint64_t length = text.size();
  data.Prepend(text);
  data.Prepend(std::string_view(reinterpret_cast<const char*>(&length), kLengthBytes));
  return data;
}

}  // namespace kernelwire
