// The readers of .npy and .safetensors. Both formats are a length, a header of text, and data.

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "formats/tensors/arrays.h"
#include "formats/tensors/npy.h"
#include "formats/tensors/safetensors.h"
#include "tests/fuzz/target.h"

namespace kernelwire::fuzz {
namespace {

constexpr std::string_view kDigits = "0123456789";

struct Format {
  size_t length_at;
  size_t length_bytes;
  std::span<const std::string_view> tokens;
};

void MutateHeader(std::string& header, const Format& format, Random& random) {
  const size_t at = random.Below(std::ssize(header) + 1);
  const size_t number = header.find_first_of(kDigits, at);
  if (number != std::string::npos && random.OneIn(2)) {
    const size_t digits = header.find_first_not_of(kDigits, number) - number;
    header.replace(number, digits,
                   absl::StrCat(random.OneIn(2) ? random.Below(9) : random.EdgeInteger()));
  } else if (random.OneIn(2)) {
    header.replace(at, random.Below(6), random.Pick(format.tokens));
  } else if (random.OneIn(2)) {
    header.insert(at, header.substr(random.Below(std::ssize(header) + 1), random.Below(60)));
  } else {
    header.replace(at, random.Below(4), random.Below(3), static_cast<char>(random.Bits()));
  }
}

// Mostly keeps the length true to the header, so that the reader gets past it.
std::string MutateFile(std::string file, const Format& format, Random& random) {
  const size_t header_at = format.length_at + format.length_bytes;
  if (file.size() <= header_at || random.OneIn(8)) {
    file.resize(random.OneIn(2) ? random.Below(std::ssize(file) + 1) : file.size() + 1);
    return file;
  }
  uint64_t length = 0;
  std::memcpy(&length, &file[format.length_at], format.length_bytes);
  std::string header = file.substr(header_at, length);
  std::string data = file.substr(header_at + header.size());

  if (random.OneIn(4)) data.resize(random.Below(25) << random.Below(4), static_cast<char>(length));
  MutateHeader(header, format, random);
  length = random.OneIn(20) ? random.EdgeInteger() : header.size();
  std::memcpy(&file[format.length_at], &length, format.length_bytes);
  return absl::StrCat(file.substr(0, header_at), header, data);
}

std::vector<HostTensor> SampleTensors(bool (*has)(DataType)) {
  std::vector<HostTensor> tensors;
  for (int number = 1; number <= kDataTypeCount; ++number) {
    const auto type = static_cast<DataType>(number);
    if (!has(type)) continue;
    tensors.push_back(HostTensor::FromNumbers(type, {2, 1, 3}, {0, 1, 2, 4, -1, 0.5}));
    tensors.push_back(HostTensor::FromNumbers(type, {}, {1}));
    tensors.push_back(HostTensor::FromNumbers(type, {3, 0}, {}));
  }
  return tensors;
}

// Does with a tensor what `kernelwire run` may.
absl::Status CheckUsable(const HostTensor& tensor) {
  ABSL_ASSIGN_OR_RETURN(const int64_t size, ContiguousBytes(tensor.type, tensor.dims));
  if (size != std::ssize(tensor.bytes)) return absl::InternalError("its bytes do not fit its dims");
  // A value that the type cannot hold is rightly refused.
  Convert(tensor, static_cast<DataType>(1 + size % kDataTypeCount)).IgnoreError();
  return absl::OkStatus();
}

absl::StatusOr<bool> RunNpy(std::string_view input) {
  // An exact allocation, so that a read past its end is seen.
  const std::vector<char> bytes(input.begin(), input.end());
  const auto stored = ParseNpy(absl::MakeCordFromExternal({bytes.data(), bytes.size()}, [] {}));
  if (absl::IsInvalidArgument(stored.status())) return false;
  ABSL_RETURN_IF_ERROR(stored.status());
  const HostTensor& tensor = stored->tensor;
  ABSL_RETURN_IF_ERROR(CheckUsable(tensor));
  if (stored->extra != nullptr) Convert(*stored, DataType::kInt32).IgnoreError();
  if (!NpyHas(tensor.type)) return true;
  ABSL_ASSIGN_OR_RETURN(const FileTensor again, ParseNpy(SerializeNpy(tensor)));
  if (again.tensor != tensor) {
    return absl::InternalError("it changes when it is written and read again");
  }
  return true;
}

absl::StatusOr<bool> RunSafetensors(std::string_view input) {
  const std::vector<char> bytes(input.begin(), input.end());
  const auto tensors = ParseSafetensors(
      FileRange::InMemory(absl::MakeCordFromExternal({bytes.data(), bytes.size()}, [] {})));
  if (absl::IsInvalidArgument(tensors.status())) return false;
  ABSL_RETURN_IF_ERROR(tensors.status());
  bool accepted = false;
  for (const auto& [name, stored] : *tensors) {
    if (absl::IsInvalidArgument(stored.status())) continue;
    ABSL_RETURN_IF_ERROR(stored.status());
    ABSL_ASSIGN_OR_RETURN(const HostTensor tensor, stored->Read());
    ABSL_RETURN_IF_ERROR(CheckUsable(tensor));
    accepted = true;
    if (!SafetensorsHas(tensor.type)) continue;
    const FileRange written = FileRange::InMemory(SerializeSafetensors({{name, tensor}}));
    ABSL_ASSIGN_OR_RETURN(auto again, ParseSafetensors(written));
    ABSL_RETURN_IF_ERROR(again[name].status());
    ABSL_ASSIGN_OR_RETURN(const HostTensor read, again[name]->Read());
    if (read != tensor) {
      return absl::InternalError("it changes when it is written and read again");
    }
  }
  return accepted;
}

}  // namespace

Target NpyTarget() {
  Target target = {.run = RunNpy};
  for (const HostTensor& tensor : SampleTensors(NpyHas)) {
    const std::string file(SerializeNpy(tensor));
    target.seeds.push_back(file);
    target.seeds.push_back(absl::StrReplaceAll(file, {{"False", "True "}, {"'<", "'>"}}));
    // Version 2 has a longer length.
    target.seeds.push_back(std::string(file).replace(6, 1, "\2").insert(10, 2, '\0'));
  }
  target.mutate = [](std::string file, Random& random) {
    static constexpr auto kTokens = std::to_array<std::string_view>(
        {"'",   "\"",  "(",   ")",   "{",    "}",     "[",       ",",       ":",
         " ",   "L",   "1,",  "0,",  "True", "False", "'descr'", "'shape'", "'fortran_order'",
         "<V2", "|V1", ">f8", ">b1", "=i4",  "f1"});
    const bool is_version_1 = file.size() > 6 && file[6] == 1;
    return MutateFile(std::move(file), {8, is_version_1 ? 2U : 4U, kTokens}, random);
  };
  return target;
}

Target SafetensorsTarget() {
  Target target = {.run = RunSafetensors};
  const std::vector<HostTensor> tensors = SampleTensors(SafetensorsHas);
  for (const HostTensor& tensor : tensors) {
    target.seeds.emplace_back(SerializeSafetensors({{"x", tensor}}));
    target.seeds.emplace_back(SerializeSafetensors({{"größe", tensor}, {"y", tensors.front()}}));
  }
  target.mutate = [](std::string file, Random& random) {
    static constexpr auto kTokens = std::to_array<std::string_view>(
        {"\"",        "[",       "]",    "{",       "}",
         ",",         ":",       "1,",   "0,",      "null",
         "true",      "1e999",   "-0.5", "\\ud800", "\\u0000",
         "F4",        "F6_E2M3", "BF16", "U16",     R"("__metadata__":{"a":"b"},)",
         "[[[[[[[[[["});
    return MutateFile(std::move(file), {0, 8, kTokens}, random);
  };
  return target;
}

}  // namespace kernelwire::fuzz
