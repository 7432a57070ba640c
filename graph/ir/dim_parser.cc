#include "graph/ir/dim_parser.h"

#include <algorithm>
#include <string>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "graph/validate/fault.h"

namespace kernelwire {
namespace {

// After an error it has no text left, so every rule returns at once.
class Parser {
 public:
  Parser(std::string_view text, SymbolLookup lookup) : rest_(text), lookup_(lookup) {}

  absl::StatusOr<Dim> Parse() {
    Dim dim = Sum();
    if (!rest_.empty()) Fail(absl::StrCat("expected +, - or * at ", Quoted(rest_)));
    if (!dim.valid()) Fail("it overflows, or has too many terms or factors");
    // Last, because a typing mistake such as "seq len" also leaves a name unknown.
    if (!unknown_.empty()) {
      Fail(absl::StrCat("no tensor's dims settle the maximum of ", Quoted(unknown_)));
    }
    if (!error_.empty()) return absl::InvalidArgumentError(error_);
    return dim;
  }

 private:
  Dim Sum() {
    Dim sum = Take("-") ? 0 - Product() : Product();
    while (true) {
      if (Take("+")) {
        sum = sum + Product();
      } else if (Take("-")) {
        sum = sum - Product();
      } else {
        return sum;
      }
    }
  }

  Dim Product() {
    Dim product = Factor();
    while (Take("*")) product = product * Factor();
    return product;
  }

  Dim Factor() {
    if (Take("(")) {
      const Dim sum = Sum();
      return Take(")") ? sum : Fail("a parenthesis is not closed");
    }
    const auto is_word = [](char c) {
      return absl::ascii_isalnum(c) || c == '_' || !absl::ascii_isascii(c);
    };
    const std::string_view word(rest_.begin(), std::ranges::find_if_not(rest_, is_word));
    if (word.empty()) return Fail(absl::StrCat("expected a name or an integer at ", Quoted(rest_)));
    rest_.remove_prefix(word.size());
    if (absl::ascii_isdigit(word.front())) {
      int64_t number = 0;
      if (absl::SimpleAtoi(word, &number)) return number;
      return Fail(absl::StrCat(Quoted(word), " is neither a name nor a 64-bit integer"));
    }
    if (const std::optional<SymbolId> symbol = lookup_(word)) return Dim::Symbol(*symbol);
    if (unknown_.empty()) unknown_ = word;
    return 0;
  }

  bool Take(std::string_view token) {
    rest_ = absl::StripLeadingAsciiWhitespace(rest_);
    return absl::ConsumePrefix(&rest_, token);
  }

  Dim Fail(std::string cause) {
    if (error_.empty()) error_ = std::move(cause);
    rest_ = "";
    return 0;
  }

  std::string_view rest_;
  SymbolLookup lookup_;
  std::string_view unknown_;  // The first name that `lookup_` lacks.
  std::string error_;
};

}  // namespace

absl::StatusOr<Dim> ParseDim(std::string_view text, SymbolLookup lookup) {
  if (text.size() > kMaxDimLength) {
    return absl::InvalidArgumentError(
        absl::StrCat("expected at most ", kMaxDimLength, " characters"));
  }
  return Parser(text, lookup).Parse();
}

}  // namespace kernelwire
