#pragma once

// Text files as editors save them: graphs, scenarios, tokens and model descriptions.

#include <cstddef>
#include <filesystem>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace kernelwire {

// The bytes of a file or a pipe. An error begins with the path.
absl::StatusOr<std::string> ReadFileBytes(const std::filesystem::path& path);

// UTF-8 without its byte-order mark, and with "\n" for each LF, CRLF or CR. The error for anything
// else begins with "line:column: ", says to save the file as UTF-8, and quotes none of the bytes.
absl::StatusOr<std::string> DecodeText(std::string_view bytes);

// Both of those. An error begins with the path.
absl::StatusOr<std::string> ReadTextFile(const std::filesystem::path& path);

// "line:column".
std::string PlaceOf(std::string_view text, size_t offset);

}  // namespace kernelwire
