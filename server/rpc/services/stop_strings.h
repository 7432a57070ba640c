#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace kernelwire {

// The file of a saved model that spells each token twice: as the first of a text, where some
// tokenizers drop its space, and then as a later one. For n tokens, it has 2n + 1 little-endian
// uint32 offsets from the start of the file, and then the bytes of the 2n spellings.
inline constexpr char kTokenBytesFile[] = "token_bytes.bin";

// Finds the token with which an output comes to hold one of several strings.
class StopStrings {
 public:
  // `token_bytes` is that file, and must outlive this. Tokens that it lacks have no bytes.
  StopStrings(std::string_view token_bytes, std::vector<std::string> stops);

  // Appends a token to the output. Returns the string that it completes; of several, the one that
  // begins first.
  std::optional<std::string_view> Add(int32_t token);

 private:
  std::string_view BytesOf(int32_t token, bool is_first) const;

  const std::string_view token_bytes_;
  const std::vector<std::string> stops_;
  size_t longest_ = 0;
  bool has_text_ = false;
  std::string tail_;  // Of the output.
};

}  // namespace kernelwire
