#include "server/engine/generate/step_calls.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <initializer_list>
#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"
#include "server/engine/execution/inline_tensor.h"
#include "server/engine/generate/cache_layout.h"
#include "server/engine/generate/generate_call.h"

namespace kernelwire {
namespace {

template <typename Number>
v1::Binding& AddData(v1::ExecuteRequest& call, const std::vector<Number>& numbers,
                     const std::vector<int64_t>& dims) {
  v1::Binding& binding = *call.add_bindings();
  const std::span<const std::byte> bytes = std::as_bytes(std::span(numbers));
  binding.mutable_data()->set_raw(CopyToCord(bytes.data(), std::ssize(bytes)));
  binding.mutable_data()->mutable_dims()->Assign(dims.begin(), dims.end());
  return binding;
}

template <typename Number>
void AddList(v1::ExecuteRequest& call, std::string_view name, const std::vector<Number>& numbers) {
  AddData(call, numbers, {std::ssize(numbers)}).set_name(name);
}

// All of the tensor, unless `dims` make a view of its start.
v1::Binding& AddResident(v1::ExecuteRequest& call, size_t tensor,
                         std::initializer_list<int64_t> dims = {}) {
  v1::Binding& binding = *call.add_bindings();
  binding.mutable_resident()->set_tensor_id(absl::StrCat(tensor));
  binding.mutable_resident()->mutable_dims()->Assign(dims.begin(), dims.end());
  return binding;
}

bool DrawsToken(const Row& row) { return row.end() >= row.sequence->length(); }

// The logits that bias and penalties change, in the sampler's terms.
struct Entries {
  void Add(int32_t row, const Adjustments& adjustments) {
    offsets.resize(row + 1, std::ssize(tokens));
    for (const auto& [token, adjustment] : adjustments) {
      tokens.push_back(token);
      biases.push_back(adjustment.bias);
      factors.push_back(adjustment.factor);
      penalties.push_back(adjustment.penalty);
    }
  }

  // Entries that belong to no row leave few sizes to capture as CUDA graphs.
  void Bind(int64_t rows, int64_t vocabulary, v1::ExecuteRequest& call) && {
    const int64_t size =
        std::min(static_cast<int64_t>(std::bit_ceil(tokens.size())), rows * vocabulary);
    const auto padded = [size](auto& list) -> auto& {
      list.resize(size);
      return list;
    };
    offsets.resize(rows + 1, std::ssize(tokens));
    AddList(call, "entry_offsets", offsets);
    AddList(call, "entry_tokens", padded(tokens));
    AddList(call, "bias", padded(biases));
    AddList(call, "factor", padded(factors));
    AddList(call, "penalty", padded(penalties));
  }

  std::vector<int64_t> offsets;
  std::vector<TokenId> tokens;
  std::vector<float> biases;
  std::vector<float> factors;
  std::vector<float> penalties;
};

Entries EntriesOf(const ModelStep& step) {
  Entries entries;
  Adjustments with_guesses;
  for (int32_t index = 0; index < std::ssize(step.rows); ++index) {
    const Row& row = step.rows[index];
    GenerateCall& request = CallOf(row);
    if (!DrawsToken(row)) continue;
    if (!row.proposed || !request.reads_history) {
      entries.Add(index, request.adjustments());
      continue;
    }
    if (!step.rows[index - 1].proposed) with_guesses = request.adjustments();
    request.Penalize(*row.proposed, with_guesses);
    entries.Add(index, with_guesses);
  }
  return entries;
}

// Empty if the reply has no such output.
template <typename Number>
std::vector<Number> ListIn(const v1::ExecuteResponse& reply, std::string_view name) {
  const auto found = std::ranges::find(reply.outputs(), name, &v1::ExecuteResponse::Output::name);
  if (found == reply.outputs().end()) return {};
  std::vector<Number> numbers(found->data().raw().size() / sizeof(Number));
  CopyFromCord(found->data().raw(), reinterpret_cast<std::byte*>(numbers.data()));
  return numbers;
}

}  // namespace

v1::ExecuteRequest ForwardCall(const Contract& contract, const ModelStep& step, int64_t rows,
                               PageId spare_page) {
  const int64_t page_size = contract.page_size;
  const auto pages_of = [page_size](const Row& row) { return (row.end() - 1) / page_size + 1; };
  StepShape shape = {.sequences = rows, .decodes = rows};
  for (const Row& row : step.rows) {
    shape.pages = std::max(shape.pages, pages_of(row));
    if (row.count > 1) --shape.decodes;
  }
  shape.pages = contract.TableWidth(shape.pages);

  std::array<std::vector<int32_t>, kRoles> inputs;
  const auto push = [&inputs](Role role, int64_t value) {
    inputs[static_cast<size_t>(role)].push_back(static_cast<int32_t>(value));
  };
  std::vector<PageId>& table = inputs[static_cast<size_t>(Role::kPageTable)];
  const auto add = [&](const Row& row, std::span<const TokenId> tokens,
                       std::span<const PageId> pages) {
    for (int64_t position = row.begin; position < row.end(); ++position) {
      push(Role::kKnownTokens, row.source_row ? 0
                               : row.proposed ? *row.proposed
                                              : tokens[position]);
      push(Role::kTokenSources, row.source_row.value_or(contract.max_batch));
      push(Role::kPositions, position);
      push(Role::kTokenPages, pages[position / page_size]);
      push(Role::kTokenSlots, position % page_size);
    }
    push(Role::kOffsets, shape.tokens += row.count);
    push(Role::kLengths, row.end());
    table.insert(table.end(), pages.begin(), pages.begin() + pages_of(row));
    table.insert(table.end(), shape.pages - pages_of(row), spare_page);
  };
  push(Role::kOffsets, 0);
  for (const Row& row : step.rows) add(row, row.sequence->tokens, row.sequence->pages);
  for (int64_t row = std::ssize(step.rows); row < rows; ++row) {
    add(Row(), std::array{TokenId{0}}, std::array{spare_page});
  }

  v1::ExecuteRequest call;
  if (!contract.decode_dim_name.empty()) {
    (*call.mutable_dim_sizes())[contract.decode_dim_name] = shape.decodes;
  }
  for (size_t role = 0; role < kRoles; ++role) {
    if (const std::optional<int64_t> uid = contract.inputs[role]) {
      AddData(call, inputs[role], shape.DimsOf(static_cast<Role>(role))).set_uid(*uid);
    }
  }
  AddResident(call, kDrawn).set_name(kDrawnTokens);
  AddResident(call, kLogits, {rows, contract.vocabulary}).set_uid(contract.logits_uid);
  for (size_t pool = 0; pool < contract.pools.size(); ++pool) {
    AddResident(call, kFirstPool + pool).set_uid(contract.pools[pool].uid);
  }
  return call;
}

SamplerCall SamplerCallFor(const ModelStep& step, int64_t rows, int64_t vocabulary) {
  SamplerCall call;
  // Zeros make a row greedy, which is the cheapest for those whose draw is not used.
  std::vector<float> temperatures(rows), top_ps(rows), min_ps(rows);
  std::vector<int32_t> top_ks(rows);
  std::vector<int64_t> seeds(rows), positions(rows);
  for (int32_t index = 0; index < std::ssize(step.rows); ++index) {
    const Row& row = step.rows[index];
    if (!DrawsToken(row)) continue;
    const GenerateCall& request = CallOf(row);
    temperatures[index] = request.sampling.temperature();
    top_ks[index] = request.sampling.top_k();
    top_ps[index] = request.sampling.top_p();
    min_ps[index] = request.sampling.min_p();
    seeds[index] = request.sampling.seed();
    positions[index] = row.end();
    call.features.logprobs |= request.logprobs.has_value();
    call.features.top_logprobs |= request.logprobs > 0;
    if (request.returns_logits && row.end() + 1 == request.final_length) {
      call.shown_rows.push_back(index);
    }
  }

  v1::ExecuteRequest& request = call.request;
  AddResident(request, kLogits, {rows, vocabulary}).set_name("logits");
  AddResident(request, kDrawn, {rows}).set_name("drawn");
  AddList(request, "temperature", temperatures);
  AddList(request, "top_k", top_ks);
  AddList(request, "top_p", top_ps);
  AddList(request, "min_p", min_ps);
  AddList(request, "seed", seeds);
  AddList(request, "position", positions);
  if (Entries entries = EntriesOf(step); !entries.tokens.empty()) {
    call.features.adjusts = true;
    std::move(entries).Bind(rows, vocabulary, request);
  }
  if (!call.shown_rows.empty()) {
    call.features.shows_logits = true;
    AddList(request, "shown_rows", call.shown_rows);
  }
  return call;
}

Draws::Draws(const v1::ExecuteResponse& reply, std::vector<int32_t> shown_rows)
    : tokens_(ListIn<TokenId>(reply, "tokens")),
      logprobs_(ListIn<float>(reply, "logprobs")),
      top_tokens_(ListIn<TokenId>(reply, "top_tokens")),
      top_logprobs_(ListIn<float>(reply, "top_logprobs")),
      shown_rows_(std::move(shown_rows)) {
  // NaN counts as the largest logit, so a row that has one draws it.
  for (size_t row = 0; const float score : ListIn<float>(reply, "scores")) {
    if (!std::isfinite(score)) tokens_[row] = kNoToken;
    ++row;
  }
  for (const v1::ExecuteResponse::Output& output : reply.outputs()) {
    if (output.name() == "shown") shown_ = output.data();
  }
}

void Draws::Report(int32_t index, const Row& row, v1::GenerateResponse& message) const {
  message.add_tokens(tokens_[index]);
  if (const std::optional<int32_t> top = CallOf(row).logprobs) {
    v1::GenerateResponse::Logprobs& logprobs = *message.add_logprobs();
    logprobs.set_logprob(logprobs_[index]);
    const size_t width = top_tokens_.size() / tokens_.size();
    for (size_t i = 0; i < std::min<size_t>(*top, width); ++i) {
      logprobs.add_top_tokens(top_tokens_[index * width + i]);
      logprobs.add_top_logprobs(top_logprobs_[index * width + i]);
    }
  }
  if (const auto shown = std::ranges::find(shown_rows_, index); shown != shown_rows_.end()) {
    const size_t bytes = shown_.raw().size() / shown_rows_.size();
    message.set_logits(
        std::string(shown_.raw().Subcord((shown - shown_rows_.begin()) * bytes, bytes)));
    message.set_logits_data_type(shown_.data_type());
  }
}

}  // namespace kernelwire
