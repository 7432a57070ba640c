#pragma once

// What a language model's graph promises the server, which v1::Generation states.

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "graph/ir/graph.h"
#include "kernelwire/v1/generation.pb.h"
#include "server/plan/bound_plan.h"

namespace kernelwire {

enum class Role : uint8_t {
  kKnownTokens,  // These two stand in for the graph's tokens. See WithTokenFeed.
  kTokenSources,
  kPositions,
  kTokenPages,
  kTokenSlots,
  kOffsets,
  kLengths,
  kPageTable,
};
inline constexpr size_t kRoles = static_cast<size_t>(Role::kPageTable) + 1;

// The sizes of one step.
struct StepShape {
  std::vector<int64_t> DimsOf(Role role) const;

  int64_t sequences = 0;
  int64_t decodes = 0;
  int64_t tokens = 0;
  int64_t pages = 0;
};

// The name of the input [max_batch + 1] that holds the draws of the step before, and then a 0.
inline constexpr std::string_view kDrawnTokens = "kernelwire.drawn_tokens";

// A step is queued before the host knows the tokens that the step before it draws. So the graph is
// made to compute its tokens, as known_tokens + drawn_tokens[token_sources].
absl::StatusOr<v1::Graph> WithTokenFeed(v1::Graph graph, const v1::Generation& generation);

// A v1::Generation that has been checked against its graph.
struct Contract {
  struct Pool {
    int64_t uid = 0;
    DataType type = DataType::kUnset;
    std::vector<int64_t> page_dims;
  };

  // `weights` are fixed to a graph that WithTokenFeed gave.
  static absl::StatusOr<Contract> Check(const BoundPlan& weights, const v1::Generation& generation);

  // Of one page in every pool.
  int64_t page_bytes() const;
  // The width of a page table whose longest row has so many pages.
  int64_t TableWidth(int64_t pages) const;

  std::array<std::optional<int64_t>, kRoles> inputs;  // Their uids, by Role.
  int64_t logits_uid = 0;
  DataType logits_type = DataType::kUnset;
  int64_t vocabulary = 0;
  std::string decode_dim_name;

  std::vector<Pool> pools;
  int64_t page_size = 0;
  int64_t max_pool_pages = 0;
  int64_t max_table_width = 0;
  bool has_fixed_table_width = false;
  std::optional<SymbolId> table_width_symbol;
  size_t symbols = 0;  // The graph's named dimensions.

  int64_t max_batch = 0;
  int64_t max_tokens = 0;
  int64_t max_length = 0;
  int64_t cache_tokens = 0;  // 0 leaves it to the server.
  std::vector<int32_t> stop_tokens;
};

}  // namespace kernelwire
