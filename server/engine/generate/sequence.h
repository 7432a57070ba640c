#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "server/engine/generate/page_pool.h"
#include "server/engine/generate/prompt_lookup.h"

namespace kernelwire {

// Stands for a draw from logits that were not finite.
inline constexpr TokenId kNoToken = -1;

// One prompt and its continuation, as the StepScheduler sees it.
struct TokenSequence {
  enum class State : uint8_t { kWaiting, kRunning, kStopped, kAtLength, kFailed, kRemoved };

  bool has_ended() const { return state > State::kRunning; }
  int64_t length() const { return std::ssize(tokens); }

  // Set by whoever adds it.
  std::string tenant;
  int64_t weights_version = 0;  // It shares pages only with sequences that agree in these two.
  std::vector<TokenId> tokens;  // The prompt, which the scheduler extends.
  int64_t final_length = 0;
  absl::flat_hash_set<TokenId> stop_tokens;
  // Whether the host must know a token before the next is drawn, as it must for penalties.
  bool reads_history = false;

  // The scheduler's.
  State state = State::kWaiting;
  int64_t arrival = 0;
  std::vector<PageId> pages;
  std::vector<PrefixHash> hashes;  // Of its full pages, as far as they have been needed.
  int64_t published_pages = 0;
  std::optional<int64_t> cached_tokens;  // What the prefix cache had when it first ran.
  int64_t scheduled_tokens = 0;          // Whose keys are in its pages, or will be after a step.
  int64_t rows_in_flight = 0;
  // Where the latest step draws its next token, until that step completes.
  std::optional<int32_t> pending_row;
  PromptLookup lookup;
  std::vector<TokenId> proposal;
};

// Consecutive tokens of a sequence that a step reads. The step draws the token after them.
struct Row {
  int64_t end() const { return begin + count; }

  std::shared_ptr<TokenSequence> sequence;
  int64_t begin = 0;
  int64_t count = 1;
  // A row of one token may be past the sequence's known tokens, in one of two ways. Its token is
  // the one that this row of the step before draws:
  std::optional<int32_t> source_row;
  // Or it is a guess, which the row before it confirms or refutes:
  std::optional<TokenId> proposed;
};

// One run of the model. Its rows of one token come first.
struct ModelStep {
  std::vector<Row> rows;
};

}  // namespace kernelwire
