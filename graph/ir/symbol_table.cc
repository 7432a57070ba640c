#include "graph/ir/symbol_table.h"

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "graph/ir/dim_parser.h"

namespace kernelwire {

SymbolTable::SymbolTable(std::span<const Mention> mentions) {
  absl::flat_hash_set<std::string_view> seen;
  std::vector<Mention> open;
  for (const Mention& mention : mentions) {
    if (seen.insert(mention.text).second && Settle(mention, false)) open.push_back(mention);
  }
  size_t settled = 0;
  do {
    settled = names_.size();
    std::erase_if(open, [this](const Mention& mention) { return !Settle(mention, true); });
  } while (names_.size() > settled);
}

bool SymbolTable::Settle(const Mention& mention, bool may_be_derived) {
  if (names_.size() > kMaxSymbols) return false;
  const auto next = static_cast<SymbolId>(names_.size());
  std::string_view fresh;
  const absl::StatusOr<Dim> dim =
      ParseDim(mention.text, [&](std::string_view name) -> std::optional<SymbolId> {
        if (const std::optional<SymbolId> known = Find(name)) return known;
        if (fresh.empty()) fresh = name;
        return fresh == name ? std::optional(next) : std::nullopt;
      });
  if (fresh.empty()) return false;
  if (!dim.ok() || (!may_be_derived && !dim->symbol())) return true;

  const std::optional<int64_t> maximum = dim->SolveFor(next, mention.maximum, maxima_);
  if (maximum.value_or(0) > 0) {
    ids_.emplace(fresh, next);
    names_.emplace_back(fresh);
    maxima_.push_back(*maximum);
  }
  return false;
}

absl::StatusOr<Dim> SymbolTable::Parse(std::string_view text) const {
  // The table stops at one name too many, which then stands for all the rest.
  if (names_.size() > kMaxSymbols) {
    return absl::InvalidArgumentError(
        absl::StrCat("a graph may have at most ", kMaxSymbols, " dimension names"));
  }
  return ParseDim(text, [this](std::string_view name) { return Find(name); });
}

std::optional<SymbolId> SymbolTable::Find(std::string_view name) const {
  const auto entry = ids_.find(name);
  return entry != ids_.end() ? std::optional(entry->second) : std::nullopt;
}

}  // namespace kernelwire
