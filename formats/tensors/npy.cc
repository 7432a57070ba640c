#include "formats/tensors/npy.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/base/no_destructor.h"
#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "formats/errors.h"
#include "formats/tensors/arrays.h"
#include "graph/validate/fault.h"
#include "re2/re2.h"

namespace kernelwire {
namespace {

constexpr std::string_view kMagic = "\x93NUMPY";

struct TypeCode {
  DataType type;
  std::string_view code;  // A descr without its byte order.
};

constexpr auto kTypeCodes = std::to_array<TypeCode>({
    {DataType::kFloat16, "f2"},
    {DataType::kFloat32, "f4"},
    {DataType::kFloat64, "f8"},
    {DataType::kInt8, "i1"},
    {DataType::kInt32, "i4"},
    {DataType::kInt64, "i8"},
    {DataType::kUint8, "u1"},
    {DataType::kBool, "b1"},
});

struct Header {
  std::optional<std::string_view> descr;
  std::optional<bool> fortran_order;
  std::optional<std::vector<int64_t>> shape;
};

// Reads the Python literal {'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }, which is
// `rest` and lies inside `file`.
absl::StatusOr<Header> ParseHeader(std::string_view file, std::string_view rest) {
  static const absl::NoDestructor<RE2> kKey(R"(\s*['"](descr|fortran_order|shape)['"]\s*:\s*)");
  static const absl::NoDestructor<RE2> kType(R"(['"]([^'"]*)['"])");
  static const absl::NoDestructor<RE2> kBool("(True|False)");
  // Python 2 wrote the L.
  static const absl::NoDestructor<RE2> kTuple(R"(\(((?:\s*\d+L?\s*,)*\s*(?:\d+L?\s*)?)\))");
  static const absl::NoDestructor<RE2> kSize(R"((\d+))");
  static const absl::NoDestructor<RE2> kComma(R"(\s*(,?)\s*)");
  const auto expected = [&](std::string_view what) {
    return Invalid("byte ", rest.data() - file.data(), ": the header should have ", what);
  };

  Header header;
  rest = absl::StripLeadingAsciiWhitespace(rest);
  if (!absl::ConsumePrefix(&rest, "{")) return expected("{");
  for (std::string_view key, value; !rest.starts_with('}');) {
    if (!RE2::Consume(&rest, *kKey, &key)) {
      return expected("a quoted key, 'descr', 'fortran_order' or 'shape', and a colon");
    }
    if (key == "descr") {
      if (rest.starts_with('['))
        return Invalid("it holds a structured array; save one field of it");
      if (!RE2::Consume(&rest, *kType, &value)) return expected("a type such as '<f4'");
      header.descr = value;
    } else if (key == "fortran_order") {
      if (!RE2::Consume(&rest, *kBool, &value)) return expected("True or False");
      header.fortran_order = value == "True";
    } else {
      const bool is_tuple = RE2::Consume(&rest, *kTuple, &value);
      header.shape.emplace();
      for (int64_t size = 0; is_tuple && RE2::FindAndConsume(&value, *kSize, &size);) {
        header.shape->push_back(size);
      }
      if (!is_tuple || RE2::PartialMatch(value, *kSize)) {
        return expected("a size below 2^63 for each dimension, in a tuple");
      }
    }
    RE2::Consume(&rest, *kComma, &value);
    if (value.empty() && !rest.starts_with('}')) return expected(", or }");
  }
  if (header.descr && header.fortran_order && header.shape) return header;
  return expected("all of 'descr', 'fortran_order' and 'shape' by now");
}

absl::StatusOr<std::string_view> FindHeader(std::string_view file) {
  constexpr size_t kVersionAt = kMagic.size();
  constexpr size_t kLengthAt = kVersionAt + 2;
  absl::Status cut_short = Invalid("byte ", file.size(), ": the file ends inside its header");
  if (file.size() < kLengthAt + 4) return cut_short;

  const int version = static_cast<uint8_t>(file[kVersionAt]);
  if (version < 1 || version > 3) {
    return Invalid("byte ", kVersionAt, ": .npy version ", version, " is not 1, 2 or 3");
  }
  const size_t text_at = kLengthAt + (version == 1 ? 2 : 4);
  size_t length = 0;
  for (size_t i = text_at; i-- > kLengthAt;) length = length << 8 | static_cast<uint8_t>(file[i]);
  if (length > file.size() - text_at) return cut_short;
  return file.substr(text_at, length);
}

// A tensor of that type, without dims or bytes.
absl::StatusOr<FileTensor> ParseDescr(std::string_view descr) {
  // How ml_dtypes saves bfloat16. NumPy's own untyped bytes are |V2.
  if (descr == "<V2") return FileTensor{{DataType::kBFloat16}};
  const std::string_view code = descr.substr(descr.find_first_of("<>|=") == 0 ? 1 : 0);
  const auto known = std::ranges::find(kTypeCodes, code, &TypeCode::code);
  if (known != kTypeCodes.end()) return FileTensor{{known->type}};
  if (const ExtraInteger* extra = FindExtraInteger(&ExtraInteger::npy_code, code)) {
    return FileTensor{{extra->stand_in}, extra};
  }
  if (code == "V1" || code == "f1") {
    return Invalid("its type ", Quoted(descr), " does not say which narrow type it is; save it as ",
                   "float32 and pass --convert, or use .safetensors");
  }
  return Invalid("its type ", Quoted(descr), " is not float16, bfloat16, float32, float64, an ",
                 "integer or bool; change it with astype()");
}

absl::Cord SwapBytes(const absl::Cord& elements, int element_bytes) {
  std::string bytes(elements);
  for (auto at = bytes.begin(); at != bytes.end(); at += element_bytes) {
    std::reverse(at, at + element_bytes);
  }
  return absl::Cord(std::move(bytes));
}

std::vector<int64_t> ColumnMajorStrides(const std::vector<int64_t>& dims) {
  std::vector<int64_t> strides(dims.size(), 1);
  for (size_t i = 1; i < dims.size(); ++i) strides[i] = strides[i - 1] * dims[i - 1];
  return strides;
}

}  // namespace

bool IsNpy(const absl::Cord& file) { return file.StartsWith(kMagic); }

absl::StatusOr<FileTensor> ParseNpy(absl::Cord file) {
  if (!IsNpy(file)) return Invalid("byte 0: a .npy file begins with \\x93NUMPY");
  const std::string_view bytes = file.Flatten();
  ABSL_ASSIGN_OR_RETURN(const std::string_view text, FindHeader(bytes));
  ABSL_ASSIGN_OR_RETURN(const Header header, ParseHeader(bytes, text));
  ABSL_ASSIGN_OR_RETURN(FileTensor stored, ParseDescr(*header.descr));
  const DataType type = stored.tensor.type;
  ABSL_ASSIGN_OR_RETURN(const int64_t size, ContiguousBytes(type, *header.shape));

  const int64_t data_at = text.data() + text.size() - bytes.data();
  if (const int64_t found = std::ssize(bytes) - data_at; found != size) {
    return Invalid("byte ", data_at, ": ", Quoted(*header.descr), " [",
                   absl::StrJoin(*header.shape, ", "), "] takes ", size,
                   " bytes, but the file has ", found, " after its header");
  }
  HostTensor& tensor = stored.tensor;
  tensor = {type, *header.shape, file.Subcord(data_at, size)};
  if (header.descr->starts_with('>')) tensor.bytes = SwapBytes(tensor.bytes, BitsOf(type) / 8);
  if (*header.fortran_order) tensor = ToContiguous(tensor, ColumnMajorStrides(tensor.dims));
  return stored;
}

bool NpyHas(DataType type) {
  return std::ranges::find(kTypeCodes, type, &TypeCode::type) != kTypeCodes.end();
}

absl::Cord SerializeNpy(const HostTensor& tensor) {
  std::string header =
      absl::StrCat("{'descr': '", BitsOf(tensor.type) == 8 ? "|" : "<",
                   std::ranges::find(kTypeCodes, tensor.type, &TypeCode::type)->code,
                   "', 'fortran_order': False, 'shape': (");
  for (const int64_t dim : tensor.dims) absl::StrAppend(&header, dim, ",");
  header += ")}";
  // The format asks for data that is aligned to 64 bytes.
  while ((kMagic.size() + 4 + header.size() + 1) % 64 != 0) header += ' ';
  header += '\n';

  const std::string version_and_length = {1, 0, static_cast<char>(header.size()),
                                          static_cast<char>(header.size() >> 8)};
  absl::Cord file(absl::StrCat(kMagic, version_and_length, header));
  file.Append(tensor.bytes);
  return file;
}

}  // namespace kernelwire
