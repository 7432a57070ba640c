#include "server/engine/generate/step_sizes.h"

#include <algorithm>
#include <bit>
#include <memory>

#include "base/portable.h"
#include "server/engine/generate/generate_call.h"

namespace kernelwire {
namespace {

// No kernel is chosen differently for fewer tokens of prompts, or for shorter sequences.
constexpr int64_t kLeastPromptTokens = 16;
constexpr int64_t kLeastKeys = 16384;

int64_t PowerOfTwo(int64_t at_least) {
  return static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(at_least)));
}

}  // namespace

StepSizes StepSizes::Of(const ModelStep& step, const Contract& contract, DeviceKind device) {
  const int64_t rows = std::ssize(step.rows);
  if (device == DeviceKind::kCpu) return {.rows = rows};

  int64_t tokens = 0;
  for (const Row& row : step.rows) tokens += row.count;
  const bool has_prompt = tokens > rows;
  StepSizes sizes = {.rows = rows};
  sizes.least_planned.assign(contract.symbols,
                             has_prompt ? std::max(tokens, kLeastPromptTokens) : tokens);
  if (const std::optional<SymbolId> width = contract.table_width_symbol) {
    sizes.least_planned[*width] = CeilDiv(kLeastKeys, contract.page_size);
  }
  // Only steps without a prompt recur often enough to replay as CUDA graphs.
  if (!has_prompt) {
    sizes.rows =
        std::min({PowerOfTwo(rows), RoundUp(rows, std::max<int64_t>(PowerOfTwo(rows) / 16, 8)),
                  contract.max_batch});
  }
  return sizes;
}

std::vector<ModelStep> WarmUpSteps(const Contract& contract, PageId spare_page) {
  const int64_t longest = std::min(contract.max_tokens, contract.max_length);
  const auto filler = std::make_shared<GenerateCall>();
  filler->tokens.resize(longest + 1);  // So that no row reaches its end, and draws.
  filler->pages.assign(CeilDiv(longest, contract.page_size), spare_page);

  std::vector<ModelStep> steps;
  const auto add = [&](int64_t decodes, int64_t tokens) {
    std::vector<Row> rows(decodes, {.sequence = filler});
    for (int64_t left = tokens - decodes; left > 0; left -= longest) {
      rows.push_back({.sequence = filler, .count = std::min(left, longest)});
    }
    const bool is_in_order = rows.back().count > 1 || decodes == tokens;
    if (is_in_order && std::ssize(rows) <= contract.max_batch) steps.push_back({std::move(rows)});
  };
  for (int64_t size = 1; size < 2 * contract.max_tokens; size *= 2) {
    const int64_t rows = std::min(size, contract.max_batch);
    if (size < 2 * contract.max_batch) add(rows, rows);
    if (size < std::min(kLeastPromptTokens, contract.max_tokens)) continue;
    for (const int64_t decodes : {0, 1}) add(decodes, std::min(size, contract.max_tokens));
  }
  return steps;
}

}  // namespace kernelwire
