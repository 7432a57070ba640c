#pragma once

#include <optional>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "graph/ir/dim.h"

namespace kernelwire {

// In characters. It bounds the depth of the parser's recursion too.
inline constexpr size_t kMaxDimLength = 256;

using SymbolLookup = absl::FunctionRef<std::optional<SymbolId>(std::string_view name)>;

// Reads names and integers joined by +, - and *, with parentheses: "batch*(past+new)". The error's
// message is only the cause.
absl::StatusOr<Dim> ParseDim(std::string_view text, SymbolLookup lookup);

}  // namespace kernelwire
