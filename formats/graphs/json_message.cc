#include "formats/graphs/json_message.h"

#include <optional>
#include <string>

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "formats/errors.h"
#include "formats/graphs/text.h"
#include "google/protobuf/json/json.h"
#include "google/protobuf/struct.pb.h"

namespace kernelwire {
namespace {

// The first character between strings that JSON has no use for, with its place and the remedy.
// Protobuf says only what it expected there, and not always where.
std::optional<std::string> FindStrayCharacter(std::string_view text) {
  int depth = 0;
  bool has_ended = false;
  bool is_in_string = false;
  for (size_t at = 0; at < text.size(); ++at) {
    const char character = text[at];
    const auto stray = [&](std::string_view cause) {
      return absl::StrCat(PlaceOf(text, at), ": ", cause);
    };
    if (is_in_string) {
      if (character == '\n') return stray("a string is not closed before the end of its line");
      if (character == '\\') ++at;
      is_in_string = character != '"';
    } else if (!absl::ascii_isspace(character)) {
      if (character == '/' || character == '#') return stray("JSON has no comments");
      if (has_ended) return stray("there is more text after every bracket is closed");
      if (character == '\'') return stray("JSON's strings take double quotes");
      if (!absl::ascii_isascii(character)) {
        return stray(
            "only strings may hold this character; retype a curly quote or a special space");
      }
      is_in_string = character == '"';
      if (character == '{' || character == '[') ++depth;
      if (character == '}' || character == ']') has_ended = --depth == 0;
    }
  }
  return std::nullopt;
}

// Where the text first has the string that `cause` puts in single quotes.
size_t FindQuoted(std::string_view cause, std::string_view text) {
  const size_t first = cause.find('\'') + 1;
  return text.find(absl::StrCat("\"", cause.substr(first, cause.rfind('\'') - first), "\""));
}

// Protobuf reads a quoted number with strtod, which also takes hexadecimal.
absl::Status RefuseHexadecimal(const google::protobuf::Struct& object,
                               const google::protobuf::Descriptor& type) {
  for (const auto& [key, value] : object.fields()) {
    const google::protobuf::FieldDescriptor* field = type.FindFieldByName(key);
    if (field == nullptr) field = type.FindFieldByCamelcaseName(key);
    if (field == nullptr || field->is_map()) continue;
    if (field->cpp_type() == google::protobuf::FieldDescriptor::CPPTYPE_STRING) continue;
    const auto check = [&](const google::protobuf::Value& item) {
      if (field->message_type() != nullptr) {
        return RefuseHexadecimal(item.struct_value(), *field->message_type());
      }
      if (field->enum_type() != nullptr ||
          !absl::StrContainsIgnoreCase(item.string_value(), "0x")) {
        return absl::OkStatus();
      }
      return Invalid("\"", key, "\" takes a decimal number, not \"", item.string_value(), "\"");
    };
    ABSL_RETURN_IF_ERROR(check(value));
    for (const auto& item : value.list_value().values()) ABSL_RETURN_IF_ERROR(check(item));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status ParseJsonMessage(std::string_view text, google::protobuf::Message& message,
                              UnknownFields unknown_fields) {
  absl::Status parsed = google::protobuf::json::JsonStringToMessage(
      text, &message,
      {.allow_legacy_nonconformant_behavior = false,
       .ignore_unknown_fields = unknown_fields == UnknownFields::kIgnore});
  if (parsed.ok()) {
    // As a field, a key may stand twice if its first value is empty. As a map's key, it never may.
    google::protobuf::Struct object;
    parsed = google::protobuf::json::JsonStringToMessage(
        text, &object, {.allow_legacy_nonconformant_behavior = false});
    if (parsed.ok()) return RefuseHexadecimal(object, *message.GetDescriptor());
  }
  if (const std::optional<std::string> stray = FindStrayCharacter(text)) {
    return absl::InvalidArgumentError(*stray);
  }
  std::string cause(parsed.message());
  absl::RemoveExtraAsciiWhitespace(&cause);  // Protobuf pads its messages at random.
  if (absl::StrContains(cause, "unknown enum value")) {
    if (const size_t at = FindQuoted(cause, text); at != std::string_view::npos) {
      cause = absl::StrCat(PlaceOf(text, at), ": ", cause);
    }
    cause += "; spell it in full, like DATA_TYPE_FLOAT16 or POINTWISE_MODE_RELU";
  } else if (cause.ends_with("unexpected EOF")) {
    cause = absl::StrCat(PlaceOf(text, text.size()), ": ", cause,
                         "; the text is cut short, or lacks a closing bracket");
  } else if (cause.ends_with("expected '}'") || cause.ends_with("expected ']'")) {
    cause += "; no comma may follow the last item";
  }
  return absl::InvalidArgumentError(cause);
}

}  // namespace kernelwire
