#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "server/engine/generate/page_pool.h"
#include "server/engine/generate/sequence.h"

namespace kernelwire {

// Continuous batching: decides what each step of a language model reads, and in which pages. It
// knows no device, clock or thread.
//
// A step takes the next token of each running sequence, then speculative tokens, then chunks of
// prompts, up to a budget. The next step may be planned while one is in flight. Steps must run in
// order, which is why a page can go to a new owner while a step that uses it is still in flight.
//
// When pages run out, the tenant with the largest share of the model loses its youngest sequence,
// which waits and is then computed again. The oldest running sequence is never pre-empted.
class StepScheduler {
 public:
  struct Options {
    int64_t pages = 0;
    int64_t page_size = 0;
    int64_t max_batch = 0;   // Rows in a step.
    int64_t max_tokens = 0;  // No fewer.
    // Speculation fills a step up to this many rows, which should cost little more than one.
    int64_t speculation_rows = 0;
  };
  struct Stats {
    int64_t running = 0;
    int64_t waiting = 0;
    int64_t held_tokens = 0;  // The room in the pages that sequences hold.
    // Totals.
    int64_t prompt_tokens = 0;
    int64_t cached_tokens = 0;
    int64_t new_tokens = 0;
    int64_t preemptions = 0;
    int64_t proposed_tokens = 0;
    int64_t accepted_tokens = 0;
  };

  explicit StepScheduler(const Options& options) : options_(options), pool_(options.pages) {}

  // The sequence must have a prompt, and all its tokens but the last must fit in the pages.
  void Add(std::shared_ptr<TokenSequence> sequence);
  // Ends a sequence at any point. Its rows in flight then count for nothing.
  void Remove(TokenSequence& sequence);

  // Has no rows if nothing can run before a step completes or a sequence is added. Read its
  // sequences' tokens and pages before any other call.
  ModelStep Plan();
  // Once for each step with rows, in order. `drawn` has a token for each row whose sequence has not
  // ended. Returns the rows whose draw counts: it has extended their sequence, or ended it, or
  // both.
  std::vector<int32_t> Complete(const ModelStep& step, std::span<const TokenId> drawn);

  // In place of Complete: what the step was to read is still to be read. A step in flight after it
  // must be taken back too.
  void Undo(const ModelStep& step);
  // The data of one of the step's sequences has made it fail. The next steps each take half of the
  // suspects and nothing else, until that sequence is in a step by itself.
  void Suspect(const ModelStep& step);

  Stats stats() const;

 private:
  using Sequences = std::map<int64_t, std::shared_ptr<TokenSequence>>;  // By arrival.
  struct Tenant {
    Sequences waiting;
    Sequences running;
    int64_t pages = 0;  // A shared page counts for each of its users.
  };

  // The three stages of Plan. The first returns whether it could do without pre-empting.
  bool GiveDecodesTheirPages();
  void Admit();
  ModelStep ChooseRows();

  void KeepHalfOfSuspects(ModelStep& step);

  bool MustAwaitTokens() const;
  Tenant* NextToAdmit();
  bool TryToStart(TokenSequence& sequence);
  // The sequence to pre-empt, or null if only the oldest is running.
  TokenSequence* Victim();
  void Preempt(TokenSequence& sequence);
  // The larger of the fractions of the batch and of the cache.
  double Share(int64_t sequences, int64_t pages) const;

  void AddProposalRows(const std::shared_ptr<TokenSequence>& sequence, int64_t count,
                       ModelStep& step);
  void AddPromptRows(int64_t budget, ModelStep& step);

  void Append(TokenSequence& sequence, TokenId token);
  void Publish(TokenSequence& sequence, int64_t computed_tokens);
  const PrefixHash& HashOfPage(TokenSequence& sequence, int64_t index) const;
  int64_t PagesFor(int64_t tokens) const;
  // Gives a running sequence pages for so many tokens, unless too few are available.
  bool TryToGrow(TokenSequence& sequence, int64_t tokens);
  // Takes it out of its queue, and frees its pages.
  void Detach(TokenSequence& sequence, TokenSequence::State next);

  const Options options_;
  PagePool pool_;
  std::map<std::string, Tenant> tenants_;  // Those with sequences.
  Sequences running_;
  absl::flat_hash_set<int64_t> suspects_;  // By arrival.
  int64_t arrivals_ = 0;
  int steps_in_flight_ = 0;
  Stats totals_;
};

}  // namespace kernelwire
