#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "server/engine/generate/page_pool.h"

namespace kernelwire {

// Guesses how one sequence goes on, from what followed its last few tokens earlier in its own text.
// A longer match earns more guesses, and a sequence whose guesses fail needs a longer one.
class PromptLookup {
 public:
  // Empty unless the text ends in a long enough repeat.
  std::vector<TokenId> Propose(std::span<const TokenId> text) const;
  // Whether the first token of a proposal was right.
  void Learn(bool was_right);

 private:
  static constexpr int64_t kMinMatch = 3;
  static constexpr int64_t kMaxMatch = 16;
  static constexpr int64_t kMaxProposal = 7;

  int64_t needed_match_ = kMinMatch;
};

}  // namespace kernelwire
