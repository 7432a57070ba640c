#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "server/engine/generate/page_pool.h"

namespace kernelwire {

// Guesses how one sequence goes on, from what followed its last few tokens earlier in its own text.
// A longer match earns more guesses. It keeps an account of the steps that its guesses have saved
// and cost, and the deeper it is in debt, the longer a match it needs. So a text that repeats only
// by chance loses about one step in all, however long it is.
class PromptLookup {
 public:
  // Empty unless the text ends in a long enough repeat.
  std::vector<TokenId> Propose(std::span<const TokenId> text) const;
  // Once for each guess that a step has checked.
  void Learn(bool was_right);

 private:
  static constexpr int64_t kMinMatch = 3;
  static constexpr int64_t kMaxMatch = 16;
  static constexpr int64_t kMaxProposal = 7;

  // The account counts the cost of a guess as 1. This is cautious for a GPU and a dense model.
  static constexpr int64_t kStepCost = 4;
  static constexpr int64_t kMaxCredit = 2 * kMaxProposal;

  int64_t credit_ = 0;
};

}  // namespace kernelwire
