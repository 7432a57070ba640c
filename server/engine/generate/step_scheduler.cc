#include "server/engine/generate/step_scheduler.h"

#include <algorithm>
#include <ranges>
#include <utility>

namespace kernelwire {
namespace {

using State = TokenSequence::State;

constexpr int kMaxStepsInFlight = 2;

// The tokens that no step has been given yet, with one that is still being drawn.
int64_t Unscheduled(const TokenSequence& sequence) {
  const int64_t length = sequence.length() + (sequence.pending_row ? 1 : 0);
  return length == sequence.final_length ? 0 : length - sequence.scheduled_tokens;
}

bool Decodes(const TokenSequence& sequence) { return Unscheduled(sequence) == 1; }
int64_t PromptBacklog(const TokenSequence& sequence) {
  return Decodes(sequence) ? 0 : Unscheduled(sequence);
}

}  // namespace

void StepScheduler::Add(std::shared_ptr<TokenSequence> sequence) {
  const int64_t arrival = sequence->arrival = ++arrivals_;
  Tenant& tenant = tenants_[sequence->tenant];
  tenant.waiting.emplace(arrival, std::move(sequence));
}

void StepScheduler::Remove(TokenSequence& sequence) {
  if (!sequence.has_ended()) Detach(sequence, State::kRemoved);
}

ModelStep StepScheduler::Plan() {
  if (steps_in_flight_ >= (suspects_.empty() ? kMaxStepsInFlight : 1) || MustAwaitTokens())
    return {};
  if (GiveDecodesTheirPages()) Admit();
  ModelStep step = ChooseRows();
  if (!suspects_.empty()) KeepHalfOfSuspects(step);
  if (step.rows.empty()) return step;

  ++steps_in_flight_;
  std::ranges::stable_partition(step.rows, [](const Row& row) { return row.count == 1; });
  for (int32_t index = 0; const Row& row : step.rows) {
    TokenSequence& sequence = *row.sequence;
    ++sequence.rows_in_flight;
    if (!row.proposed) {
      sequence.scheduled_tokens = row.end();
      if (row.end() >= sequence.length()) sequence.pending_row = index;
    }
    ++index;
  }
  return step;
}

// Going on without such a sequence would split the batch into two that take turns.
bool StepScheduler::MustAwaitTokens() const {
  return std::ranges::any_of(running_ | std::views::values, [](const auto& sequence) {
    return sequence->pending_row && (sequence->reads_history || !sequence->proposal.empty());
  });
}

bool StepScheduler::GiveDecodesTheirPages() {
  const int64_t preemptions = totals_.preemptions;
  for (auto next = running_.begin(); next != running_.end();) {
    const auto [arrival, sequence] = *next;
    while (sequence->state == State::kRunning && Decodes(*sequence) &&
           !TryToGrow(*sequence, sequence->scheduled_tokens + 1)) {
      Preempt(*Victim());  // There is one, since a sequence fits by itself.
    }
    next = running_.upper_bound(arrival);
  }
  return totals_.preemptions == preemptions;
}

void StepScheduler::Admit() {
  while (Tenant* const tenant = NextToAdmit()) {
    TokenSequence& sequence = *tenant->waiting.begin()->second;
    if (sequence.rows_in_flight > 0) return;  // It was pre-empted, and may yet get a token.
    if (TryToStart(sequence)) continue;

    // It may take the place of another tenant's, unless that one could then take it back.
    TokenSequence* const victim = Victim();
    if (victim == nullptr) return;
    const Tenant& other = tenants_.at(victim->tenant);
    if (Share(std::ssize(other.running) - 1, other.pages - std::ssize(victim->pages)) <
        Share(std::ssize(tenant->running) + 1, tenant->pages + PagesFor(sequence.length()))) {
      return;
    }
    Preempt(*victim);
  }
}

// A tenant with a step's worth of prompts under way gets no more yet. Its next one would only hold
// pages, and miss the prefix that those may be about to publish.
StepScheduler::Tenant* StepScheduler::NextToAdmit() {
  Tenant* best = nullptr;
  const auto rank = [this](const Tenant& tenant) {
    return std::pair(Share(std::ssize(tenant.running), tenant.pages),
                     tenant.waiting.begin()->first);
  };
  for (Tenant& tenant : tenants_ | std::views::values) {
    if (tenant.waiting.empty() || (best != nullptr && rank(*best) < rank(tenant))) continue;
    int64_t backlog = 0;
    for (const auto& [arrival, sequence] : tenant.running) backlog += PromptBacklog(*sequence);
    if (backlog < options_.max_tokens) best = &tenant;
  }
  return best;
}

bool StepScheduler::TryToStart(TokenSequence& sequence) {
  if (std::ssize(running_) == options_.max_batch) return false;

  // The last token is always computed, for its logits.
  std::vector<PageId> cached;
  while (std::ssize(cached) < (sequence.length() - 1) / options_.page_size) {
    const std::optional<PageId> page = pool_.Find(HashOfPage(sequence, std::ssize(cached)));
    if (!page) break;
    cached.push_back(*page);
  }
  const int64_t held = std::ranges::count_if(cached, [this](PageId p) { return pool_.is_held(p); });
  // Filling the last pages would only get it pre-empted in the next step.
  const int64_t headroom = std::min(std::ssize(running_), pool_.size() / 100);
  if (PagesFor(sequence.length()) - held + headroom > pool_.available()) return false;

  Tenant& tenant = tenants_.at(sequence.tenant);
  running_.insert(*tenant.running.insert(tenant.waiting.extract(sequence.arrival)).position);
  sequence.state = State::kRunning;
  for (const PageId page : cached) pool_.Share(page);
  tenant.pages += std::ssize(cached);
  sequence.published_pages = std::ssize(cached);
  sequence.scheduled_tokens = std::ssize(cached) * options_.page_size;
  sequence.pages = std::move(cached);
  if (!sequence.cached_tokens) {
    sequence.cached_tokens = sequence.scheduled_tokens;
    totals_.cached_tokens += sequence.scheduled_tokens;
    totals_.prompt_tokens += sequence.length();
  }
  return TryToGrow(sequence, sequence.length());
}

TokenSequence* StepScheduler::Victim() {
  TokenSequence* victim = nullptr;
  std::pair<double, int64_t> worst;
  for (const Tenant& tenant : tenants_ | std::views::values) {
    if (tenant.running.empty()) continue;
    const auto& [arrival, youngest] = *tenant.running.rbegin();
    const std::pair rank(Share(std::ssize(tenant.running), tenant.pages), arrival);
    if (arrival == running_.begin()->first || rank < worst) continue;
    worst = rank;
    victim = youngest.get();
  }
  return victim;
}

void StepScheduler::Preempt(TokenSequence& sequence) {
  ++totals_.preemptions;
  tenants_.at(sequence.tenant).waiting.insert(*running_.find(sequence.arrival));
  Detach(sequence, State::kWaiting);
}

double StepScheduler::Share(int64_t sequences, int64_t pages) const {
  return std::max(static_cast<double>(sequences) / static_cast<double>(options_.max_batch),
                  static_cast<double>(pages) / static_cast<double>(options_.pages));
}

ModelStep StepScheduler::ChooseRows() {
  ModelStep step;
  int64_t spare_rows =
      std::min(options_.speculation_rows, options_.max_batch) - std::ssize(running_);
  for (const auto& [arrival, sequence] : running_) {
    if (!Decodes(*sequence)) continue;
    step.rows.push_back({.sequence = sequence,
                         .begin = sequence->scheduled_tokens,
                         .source_row = sequence->pending_row});
    const int64_t rows = std::ssize(step.rows);
    AddProposalRows(sequence, spare_rows, step);
    spare_rows -= std::ssize(step.rows) - rows;
  }
  // Whoever is reading a stream waits for the whole step, so beside decodes it is shorter. Long
  // steps are more efficient, though, which counts for more once a queue has built up.
  const int64_t decodes = std::ssize(step.rows);
  const int64_t shorter = std::clamp(4 * decodes, options_.max_tokens / 2, options_.max_tokens);
  AddPromptRows((stats().waiting >= decodes ? options_.max_tokens : shorter) - decodes, step);
  return step;
}

void StepScheduler::KeepHalfOfSuspects(ModelStep& step) {
  std::vector<int64_t> present;
  for (const Row& row : step.rows) {
    const int64_t arrival = row.sequence->arrival;
    if (!row.proposed && suspects_.contains(arrival)) present.push_back(arrival);
  }
  if (present.empty()) return suspects_.clear();
  const absl::flat_hash_set<int64_t> kept(present.begin(), present.end() - std::ssize(present) / 2);
  std::erase_if(step.rows, [&](const Row& row) { return !kept.contains(row.sequence->arrival); });
}

void StepScheduler::AddProposalRows(const std::shared_ptr<TokenSequence>& sequence, int64_t count,
                                    ModelStep& step) {
  const int64_t length = sequence->length();
  count = std::min({count, std::ssize(sequence->proposal), sequence->final_length - length - 1});
  for (int64_t i = 0; i < count && TryToGrow(*sequence, length + i + 1); ++i) {
    step.rows.push_back(
        {.sequence = sequence, .begin = length + i, .proposed = sequence->proposal[i]});
    ++totals_.proposed_tokens;
  }
}

// The tenants share the budget evenly, and each spends its part on its oldest prompts.
void StepScheduler::AddPromptRows(int64_t budget, ModelStep& step) {
  std::vector<std::pair<int64_t, const Tenant*>> backlogs;
  for (const Tenant& tenant : tenants_ | std::views::values) {
    int64_t backlog = 0;
    for (const auto& [arrival, sequence] : tenant.running) backlog += PromptBacklog(*sequence);
    if (backlog > 0) backlogs.emplace_back(backlog, &tenant);
  }
  // The smallest first, so that what it leaves goes to the others.
  std::ranges::stable_sort(backlogs, {}, [](const auto& each) { return each.first; });
  for (int64_t tenants = std::ssize(backlogs); const auto& [backlog, tenant] : backlogs) {
    int64_t part = budget / tenants--;
    for (const auto& [arrival, sequence] : tenant->running) {
      const int64_t count = std::min(part, PromptBacklog(*sequence));
      if (count == 0) continue;
      step.rows.push_back(
          {.sequence = sequence, .begin = sequence->scheduled_tokens, .count = count});
      part -= count;
      budget -= count;
    }
  }
}

std::vector<int32_t> StepScheduler::Complete(const ModelStep& step,
                                             std::span<const TokenId> drawn) {
  --steps_in_flight_;
  std::vector<int32_t> extended;
  for (int32_t index = 0; index < std::ssize(step.rows); ++index) {
    const Row& row = step.rows[index];
    TokenSequence& sequence = *row.sequence;
    --sequence.rows_in_flight;
    suspects_.erase(sequence.arrival);
    if (sequence.has_ended()) continue;

    if (row.proposed) {
      // After a wrong guess the sequence stops growing, and so falls short of the later ones.
      const bool is_right =
          row.end() == sequence.length() && sequence.tokens.back() == *row.proposed;
      sequence.lookup.Learn(is_right);
      if (!is_right) continue;
      ++totals_.accepted_tokens;
      if (sequence.state == State::kRunning) sequence.scheduled_tokens = row.end();
    }
    if (sequence.state == State::kRunning) Publish(sequence, row.end());
    if (row.end() < sequence.length()) continue;  // More of its prompt is to come.
    if (sequence.scheduled_tokens <= row.end()) sequence.pending_row.reset();
    extended.push_back(index);
    Append(sequence, drawn[index]);
  }

  const bool may_speculate = std::ssize(running_) < options_.speculation_rows;
  for (const int32_t index : extended) {
    TokenSequence& sequence = *step.rows[index].sequence;
    sequence.proposal.clear();
    if (may_speculate && sequence.state == State::kRunning) {
      sequence.proposal = sequence.lookup.Propose(sequence.tokens);
    }
  }
  return extended;
}

void StepScheduler::Undo(const ModelStep& step) {
  --steps_in_flight_;
  for (const Row& row : step.rows) {
    TokenSequence& sequence = *row.sequence;
    --sequence.rows_in_flight;
    sequence.scheduled_tokens = std::min(sequence.scheduled_tokens, row.begin);
    sequence.pending_row.reset();
    sequence.proposal.clear();
  }
}

void StepScheduler::Suspect(const ModelStep& step) {
  suspects_.clear();
  for (const Row& row : step.rows) suspects_.insert(row.sequence->arrival);
}

void StepScheduler::Append(TokenSequence& sequence, TokenId token) {
  if (token == kNoToken) return Detach(sequence, State::kFailed);
  ++totals_.new_tokens;
  sequence.tokens.push_back(token);
  if (sequence.stop_tokens.contains(token)) return Detach(sequence, State::kStopped);
  if (sequence.length() == sequence.final_length) Detach(sequence, State::kAtLength);
}

void StepScheduler::Publish(TokenSequence& sequence, int64_t computed_tokens) {
  for (int64_t& page = sequence.published_pages; page < computed_tokens / options_.page_size;
       ++page) {
    pool_.Publish(sequence.pages[page], HashOfPage(sequence, page));
  }
}

const PrefixHash& StepScheduler::HashOfPage(TokenSequence& sequence, int64_t index) const {
  std::vector<PrefixHash>& hashes = sequence.hashes;
  while (std::ssize(hashes) <= index) {
    hashes.push_back(ExtendPrefixHash(
        hashes.empty() ? EmptyPrefixHash(sequence.tenant, sequence.weights_version) : hashes.back(),
        std::span(sequence.tokens)
            .subspan(hashes.size() * options_.page_size, options_.page_size)));
  }
  return hashes[index];
}

int64_t StepScheduler::PagesFor(int64_t tokens) const {
  return (tokens + options_.page_size - 1) / options_.page_size;
}

bool StepScheduler::TryToGrow(TokenSequence& sequence, int64_t tokens) {
  const int64_t missing = PagesFor(tokens) - std::ssize(sequence.pages);
  if (missing <= 0) return true;
  if (missing > pool_.available()) return false;
  for (int64_t i = 0; i < missing; ++i) sequence.pages.push_back(pool_.Allocate());
  tenants_.at(sequence.tenant).pages += missing;
  return true;
}

void StepScheduler::Detach(TokenSequence& sequence, State next) {
  const auto found = tenants_.find(sequence.tenant);
  Tenant& tenant = found->second;
  // The end of a prefix is released first, and so is evicted before its start.
  for (const PageId page : sequence.pages | std::views::reverse) pool_.Release(page);
  tenant.pages -= std::ssize(sequence.pages);
  sequence.pages.clear();
  sequence.proposal.clear();
  sequence.scheduled_tokens = 0;

  const int64_t arrival = sequence.arrival;  // Erasing may destroy the sequence.
  const bool was_waiting = std::exchange(sequence.state, next) == State::kWaiting;
  (was_waiting ? tenant.waiting : tenant.running).erase(arrival);
  running_.erase(arrival);
  if (tenant.waiting.empty() && tenant.running.empty()) tenants_.erase(found);
}

StepScheduler::Stats StepScheduler::stats() const {
  Stats stats = totals_;
  stats.running = std::ssize(running_);
  for (const auto& [name, tenant] : tenants_) stats.waiting += std::ssize(tenant.waiting);
  stats.held_tokens = (pool_.size() - pool_.available()) * options_.page_size;
  return stats;
}

}  // namespace kernelwire
