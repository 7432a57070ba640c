#include "server/engine/generate/prompt_lookup.h"

#include <algorithm>

namespace kernelwire {

std::vector<TokenId> PromptLookup::Propose(std::span<const TokenId> text) const {
  const int64_t size = std::ssize(text);
  int64_t match = 0;
  int64_t next = 0;  // Where the longest match ends. The latest wins a tie.
  for (int64_t end = size - 1; end > match && match < kMaxMatch; --end) {
    const int64_t most = std::min(end, kMaxMatch);
    int64_t length = 0;
    while (length < most && text[end - 1 - length] == text[size - 1 - length]) ++length;
    if (length > match) {
      match = length;
      next = end;
    }
  }
  if (match < kMinMatch - std::min<int64_t>(credit_, 0)) return {};

  std::vector<TokenId> proposal(std::min(match, kMaxProposal));
  const int64_t period = size - next;  // A match that runs into the end of the text is a cycle.
  for (int64_t i = 0; i < std::ssize(proposal); ++i) proposal[i] = text[next + i % period];
  return proposal;
}

void PromptLookup::Learn(bool was_right) {
  credit_ =
      std::clamp(credit_ + (was_right ? kStepCost : 0) - 1, kMinMatch - kMaxMatch, kMaxCredit);
}

}  // namespace kernelwire
