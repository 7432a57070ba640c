#pragma once

#include <concepts>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

namespace kernelwire::client {

// Names one field of an op's Protobuf message. `Held` is what reading it gives: a value, a
// std::optional for a field that may stay unset, or a std::vector.
template <typename Proto, typename Held>
struct Attribute {
  std::string_view name;
};

namespace internal {

template <typename Held>
struct AttributeTraits {
  using Element = Held;
  using Argument = Held;
};
template <typename T>
struct AttributeTraits<std::optional<T>> : AttributeTraits<T> {};
template <typename T>
struct AttributeTraits<std::vector<T>> {
  using Element = T;
  using Argument = std::vector<T>;
};

template <typename T>
concept Integer = std::integral<T> && !std::same_as<T, bool>;

// Whether a `Value` may set an attribute that takes an `Argument`. It leaves out the conversions
// of C++ that lose or invent a meaning: from null, to and from bool and enums, and narrowing.
template <typename Value, typename Argument>
concept ValueFor =
    std::same_as<Value, Argument> ||
    (Integer<Value> && Integer<Argument> && requires(Value value) { Argument{value}; }) ||
    (std::same_as<Argument, double> && (Integer<Value> || std::same_as<Value, float>)) ||
    (std::same_as<Argument, std::string> &&
     (std::is_array_v<Value> || std::same_as<Value, std::string_view>) &&
     std::constructible_from<std::string, const Value&>);

}  // namespace internal
}  // namespace kernelwire::client
