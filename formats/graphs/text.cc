#include "formats/graphs/text.h"

#include <algorithm>
#include <array>
#include <cerrno>
#include <fstream>
#include <string>
#include <string_view>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "formats/errors.h"
#include "utf8_validity.h"

namespace kernelwire {
namespace {

constexpr size_t kMaxFileBytes = size_t{256} << 20;

}  // namespace

// Reads to the end instead of asking for the size, so that pipes work.
absl::StatusOr<std::string> ReadFileBytes(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  std::string bytes;
  std::array<char, 1 << 16> chunk = {};
  while (file && bytes.size() <= kMaxFileBytes) {
    file.read(chunk.data(), chunk.size());
    bytes.append(chunk.data(), file.gcount());
  }
  if (bytes.size() > kMaxFileBytes) {
    return Invalid(path.string(), ": such a file holds at most ", kMaxFileBytes >> 20, " MiB");
  }
  if (!file.eof()) return absl::ErrnoToStatus(errno, path.string());
  return bytes;
}

absl::StatusOr<std::string> DecodeText(std::string_view bytes) {
  std::string text =
      absl::StrReplaceAll(absl::StripPrefix(bytes, "\xEF\xBB\xBF"), {{"\r\n", "\n"}, {"\r", "\n"}});
  const size_t valid = std::min(utf8_range::SpanStructurallyValid(text), text.find('\0'));
  if (valid == text.size()) return text;
  return Invalid(PlaceOf(text, valid),
                 ": the text is not UTF-8 (UTF-16, perhaps); save it as UTF-8");
}

absl::StatusOr<std::string> ReadTextFile(const std::filesystem::path& path) {
  ABSL_ASSIGN_OR_RETURN(const std::string bytes, ReadFileBytes(path));
  absl::StatusOr<std::string> text = DecodeText(bytes);
  if (text.ok()) return text;
  return Invalid(path.string(), ":", text.status().message());
}

std::string PlaceOf(std::string_view text, size_t offset) {
  const std::string_view before = text.substr(0, offset);
  return absl::StrCat(std::ranges::count(before, '\n') + 1, ":", offset - before.rfind('\n'));
}

}  // namespace kernelwire
