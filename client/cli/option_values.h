#pragma once

// How the values of options are read and stored.

#include <concepts>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/time/time.h"
#include "google/protobuf/map.h"
#include "google/protobuf/repeated_field.h"

namespace kernelwire::cli {

// Abseil reads the numbers, because CLI11 takes 010 for 8 and finds NaN within any range.
bool Read(std::string_view text, std::integral auto& to) { return absl::SimpleAtoi(text, &to); }
inline bool Read(std::string_view text, float& to) { return absl::SimpleAtof(text, &to); }
inline bool Read(std::string_view text, double& to) { return absl::SimpleAtod(text, &to); }
inline bool Read(std::string_view text, absl::Duration& to) {
  return absl::ParseDuration(text, &to);
}
inline bool Read(std::string_view text, std::string& to) { return !(to = text).empty(); }

// What an option does with each value that it is given.
struct Value {
  std::function<bool(std::string_view text)> store;  // Returns whether the text is valid.
  std::string expected;  // For errors. If empty, the placeholder in the help says enough.
};

inline Value Text(std::string& to, std::string_view suffix = "") {
  return {[&to, suffix](auto text) { return Read(text, to) && text.ends_with(suffix); },
          suffix.empty() ? "" : absl::StrCat("a ", suffix, " file")};
}

inline Value Texts(std::vector<std::string>& to) {
  return {[&to](auto text) { return Read(text, to.emplace_back()); }};
}

template <typename T>
Value Between(T& to, std::type_identity_t<T> least, std::type_identity_t<T> most) {
  const std::string_view kind = std::integral<T>         ? "integers"
                                : std::floating_point<T> ? "numbers"
                                                         : "a duration, such as 30s,";
  return {[=, &to](auto text) { return Read(text, to) && to >= least && to <= most; },
          absl::StrCat(kind, " from ", least, " to ", most)};
}

// N[,N...]
template <typename T>
Value ListBetween(std::vector<T>& to, T least, T most) {
  const auto store = [=, &to](std::string_view text) {
    return absl::c_all_of(absl::StrSplit(text, ','), [&](std::string_view item) {
      return Between(to.emplace_back(), least, most).store(item);
    });
  };
  T unused{};
  return {store, Between(unused, least, most).expected};
}

// A number in a request. The server checks its range.
template <typename Message, typename T>
Value Field(Message& message, void (Message::*set)(T)) {
  const auto store = [&message, set](std::string_view text) {
    T number{};
    if (!Read(text, number)) return false;
    (message.*set)(number);
    return true;
  };
  return {store, std::integral<T> ? "an integer" : "a number"};
}

// ID[,ID...]
inline Value Tokens(google::protobuf::RepeatedField<int32_t>& to) {
  return {[&to](std::string_view text) {
    return absl::c_all_of(absl::StrSplit(text, ','),
                          [&](std::string_view item) { return Read(item, *to.Add()); });
  }};
}

// ID=X
inline Value ByToken(google::protobuf::Map<int32_t, float>& to) {
  const auto store = [&to](std::string_view text) {
    const std::pair<std::string_view, std::string_view> parts =
        absl::StrSplit(text, absl::MaxSplits('=', 1));
    int32_t token = 0;
    return Read(parts.first, token) && !to.contains(token) && Read(parts.second, to[token]);
  };
  return {store, "ID=X, once for each ID"};
}

}  // namespace kernelwire::cli
