#include "graph/graph_file.h"

#include <algorithm>
#include <array>
#include <cerrno>
#include <fstream>
#include <string>
#include <string_view>

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "google/protobuf/io/tokenizer.h"
#include "google/protobuf/json/json.h"
#include "google/protobuf/text_format.h"

namespace kernelwire {
namespace {

constexpr size_t kMaxFileBytes = size_t{256} << 20;

// Keeps the first error: the later ones follow from it.
class FirstError : public google::protobuf::io::ErrorCollector {
 public:
  void RecordError(int line, int column, std::string_view message) override {
    if (text_.empty()) text_ = absl::StrCat(line + 1, ":", column + 1, ": ", message);
  }
  const std::string& text() const { return text_; }

 private:
  std::string text_;
};

// Reads to the end instead of asking for the size, so that pipes work.
absl::StatusOr<std::string> ReadBytes(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  std::string bytes;
  std::array<char, 1 << 16> chunk = {};
  while (file && bytes.size() <= kMaxFileBytes) {
    file.read(chunk.data(), chunk.size());
    bytes.append(chunk.data(), file.gcount());
  }
  if (bytes.size() > kMaxFileBytes) {
    return absl::InvalidArgumentError(
        absl::StrCat(path.string(), ": a graph file holds at most ", kMaxFileBytes >> 20, " MiB"));
  }
  if (!file.eof()) return absl::ErrnoToStatus(errno, path.string());
  return bytes;
}

// Every tensor with a uid puts the byte 0x08 into the binary format.
bool IsBinary(std::string_view bytes) {
  return std::ranges::any_of(
      bytes, [](char byte) { return absl::ascii_iscntrl(byte) && !absl::ascii_isspace(byte); });
}

}  // namespace

absl::StatusOr<v1::Graph> ReadGraphFile(const std::filesystem::path& path) {
  ABSL_ASSIGN_OR_RETURN(const std::string bytes, ReadBytes(path));
  const auto refuse = [&](std::string_view cause) {
    return absl::InvalidArgumentError(absl::StrCat(path.string(), ":", cause));
  };
  if (bytes.starts_with("\xFF\xFE") || bytes.starts_with("\xFE\xFF")) {
    return refuse(" the file is UTF-16; save it as UTF-8");
  }

  v1::Graph graph;
  if (IsBinary(bytes)) {
    if (graph.ParseFromString(bytes)) return graph;
    return refuse(" the file is not text, and not a whole binary kernelwire.v1.Graph either");
  }
  const std::string_view text = absl::StripPrefix(bytes, "\xEF\xBB\xBF");
  const std::string_view content = absl::StripAsciiWhitespace(text);
  if (content.empty()) return refuse(" the file is empty");
  if (content.starts_with("//") || content.starts_with("/*")) {
    return refuse(" JSON has no comments; remove this one, or use the text format and #");
  }
  if (content.starts_with('{') || content.starts_with('[')) {
    const absl::Status status = google::protobuf::json::JsonStringToMessage(text, &graph);
    if (status.ok()) return graph;
    std::string cause(status.message());
    absl::RemoveExtraAsciiWhitespace(&cause);  // Protobuf pads its messages at random.
    if (absl::StrContains(cause, "unknown enum value")) {
      cause += "; spell it in full, like DATA_TYPE_FLOAT16 or POINTWISE_MODE_RELU";
    }
    return refuse(absl::StrCat(" ", cause));
  }
  FirstError error;
  google::protobuf::TextFormat::Parser parser;
  parser.RecordErrorsTo(&error);
  if (!parser.ParseFromString(text, &graph)) return refuse(error.text());
  return graph;
}

}  // namespace kernelwire
