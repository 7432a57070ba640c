#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "graph/ir/dim.h"

namespace kernelwire {

// A graph's named dimensions and their maxima.
class SymbolTable {
 public:
  static constexpr size_t kMaxSymbols = 64;

  // One entry of a tensor's dim_names, with its entry in dims.
  struct Mention {
    std::string_view text;
    int64_t maximum;
  };

  // A name gets its maximum from the first mention that is only that name, or else from one that
  // is linear in it and whose other names are settled. Names are numbered in the order in which
  // they are settled, so their spelling does not matter.
  explicit SymbolTable(std::span<const Mention> mentions);

  absl::StatusOr<Dim> Parse(std::string_view text) const;
  std::optional<SymbolId> Find(std::string_view name) const;

  std::span<const std::string> names() const { return names_; }
  Sizes maxima() const { return maxima_; }

 private:
  // Returns whether the mention may yet settle a name, once others are settled.
  bool Settle(const Mention& mention, bool may_be_derived);

  std::vector<std::string> names_;
  std::vector<int64_t> maxima_;
  absl::flat_hash_map<std::string, SymbolId> ids_;
};

}  // namespace kernelwire
