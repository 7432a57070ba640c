#include "formats/graphs/graph_file.h"

#include <algorithm>
#include <string>
#include <string_view>

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "formats/errors.h"
#include "formats/graphs/json_message.h"
#include "formats/graphs/text.h"
#include "google/protobuf/io/coded_stream.h"
#include "google/protobuf/io/tokenizer.h"
#include "google/protobuf/text_format.h"
#include "google/protobuf/wire_format_lite.h"

namespace kernelwire {
namespace {

constexpr std::string_view kNotAscii =
    "only strings and comments may hold this character; retype a curly quote or a special space";

// Keeps the first error: the later ones follow from it.
class FirstError : public google::protobuf::io::ErrorCollector {
 public:
  void RecordError(int line, int column, std::string_view message) override {
    if (message.starts_with("Interpreting non ascii")) message = kNotAscii;
    if (text_.empty()) text_ = absl::StrCat(line + 1, ":", column + 1, ": ", message);
  }
  const std::string& text() const { return text_; }

 private:
  std::string text_;
};

bool IsEmpty(const v1::Graph& graph) { return graph.tensors().empty() && graph.nodes().empty(); }

// Reads one tensor or node at a time, since Protobuf does not tell where a message is broken.
absl::StatusOr<v1::Graph> ParseBinary(std::string_view bytes) {
  using google::protobuf::internal::WireFormatLite;
  google::protobuf::io::CodedInputStream input(reinterpret_cast<const uint8_t*>(bytes.data()),
                                               static_cast<int>(bytes.size()));
  v1::Graph graph;
  for (size_t at = 0; at < bytes.size(); at = input.CurrentPosition()) {
    if (!WireFormatLite::SkipField(&input, input.ReadTag()) ||
        !graph.MergeFromString(bytes.substr(at, input.CurrentPosition() - at))) {
      return Invalid("it is broken or cut short from byte ", at);
    }
  }
  if (IsEmpty(graph)) return Invalid("it is empty");
  return graph;
}

absl::StatusOr<v1::Graph> ParseJson(std::string_view text) {
  v1::Graph graph;
  const absl::Status parsed = ParseJsonMessage(text, graph);
  if (!parsed.ok()) return Invalid(" ", parsed.message());
  return graph;
}

absl::StatusOr<v1::Graph> ParseText(std::string_view text) {
  FirstError error;
  google::protobuf::TextFormat::Parser parser;
  parser.RecordErrorsTo(&error);
  v1::Graph graph;
  if (!parser.ParseFromString(text, &graph)) return Invalid(error.text());
  // Of Protobuf's parsers, only the binary one checks that a string is UTF-8.
  if (!v1::Graph().ParseFromString(graph.SerializeAsString())) {
    return Invalid(R"( a string has an escape, such as "\xff", that is not UTF-8)");
  }
  return graph;
}

// An error is to follow the file's name and a colon.
absl::StatusOr<v1::Graph> Parse(std::string_view bytes) {
  const absl::StatusOr<std::string> decoded = DecodeText(bytes);
  // Every tensor with a uid puts the byte 0x08 into the binary format.
  const auto* control = std::ranges::find_if(
      bytes, [](char byte) { return absl::ascii_iscntrl(byte) && !absl::ascii_isspace(byte); });
  if (control != bytes.end()) {
    absl::StatusOr<v1::Graph> graph = ParseBinary(bytes);
    if (graph.ok()) return graph;
    const std::string as_text =
        decoded.ok() ? "it has a control character at " + PlaceOf(bytes, control - bytes.begin())
                     : absl::StrCat("at ", decoded.status().message());
    return Invalid(" as a binary kernelwire.v1.Graph ", graph.status().message(), ", and as text ",
                   as_text);
  }

  ABSL_ASSIGN_OR_RETURN(const std::string text, decoded);
  const std::string_view content = absl::StripAsciiWhitespace(text);
  if (content.empty()) return Invalid(" the file is empty");
  if (content.starts_with("//") || content.starts_with("/*")) {
    return Invalid(" JSON has no comments; remove this one, or use the text format and #");
  }
  return content.starts_with('{') || content.starts_with('[') ? ParseJson(text) : ParseText(text);
}

}  // namespace

absl::StatusOr<v1::Graph> ReadGraphFile(const std::filesystem::path& path) {
  ABSL_ASSIGN_OR_RETURN(const std::string bytes, ReadFileBytes(path));
  absl::StatusOr<v1::Graph> graph = Parse(bytes);
  if (!graph.ok()) return Invalid(path.string(), ":", graph.status().message());
  if (IsEmpty(*graph)) return Invalid(path.string(), ": the file has no tensors and no nodes");
  return graph;
}

}  // namespace kernelwire
