// Runs the scheduler against a model of the device: a pool that remembers, for each slot, the
// tenant and all the tokens that its keys were computed from. A draw depends on what its row finds
// there, so a page that is lost, shared wrongly or written late changes tokens.

#include "server/engine/generate/step_scheduler.h"

#include <algorithm>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <numeric>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace kernelwire {
namespace {

using State = TokenSequence::State;
using Tokens = std::vector<TokenId>;
using ::testing::ElementsAre;

constexpr TokenId kVocabulary = 6;

uint64_t Mix(uint64_t digest, uint64_t value) {
  digest = (digest ^ value) * 0x9E3779B97F4A7C15 + 1;
  return digest ^ digest >> 29;
}

uint64_t Digest(const std::string& tenant, std::span<const TokenId> tokens) {
  return std::accumulate(tokens.begin(), tokens.end(), Mix(0, tenant.at(0)), Mix);
}

// Mostly counts round, so that there is something to speculate on.
TokenId Draw(uint64_t digest, TokenId last) {
  return static_cast<TokenId>((digest % 8 == 0 ? digest / 8 : last + 1) % kVocabulary);
}

Tokens Alone(const std::string& tenant, Tokens tokens, size_t length) {
  for (uint64_t digest = Digest(tenant, tokens); tokens.size() < length;) {
    tokens.push_back(Draw(digest, tokens.back()));
    digest = Mix(digest, tokens.back());
  }
  return tokens;
}

class Rig {
 public:
  explicit Rig(const StepScheduler::Options& options) : scheduler(options), options_(options) {}

  std::shared_ptr<TokenSequence> Add(std::string tenant, Tokens prompt, int64_t new_tokens) {
    auto sequence = std::make_shared<TokenSequence>();
    sequence->tenant = std::move(tenant);
    sequence->final_length = std::ssize(prompt) + new_tokens;
    sequence->tokens = std::move(prompt);
    scheduler.Add(sequence);
    return sequence;
  }

  // Plans a step, and runs it at once: the device runs steps in order, whenever that may be.
  const ModelStep* Launch() {
    ModelStep step = scheduler.Plan();
    if (step.rows.empty()) return nullptr;
    CheckLimits(step);
    Tokens drawn;
    for (const Row& row : step.rows) drawn.push_back(Run(row));
    drawn_ = drawn;
    return &flights_.emplace_back(std::move(step), std::move(drawn)).first;
  }

  // Returns the sequences that it has ended.
  std::vector<TokenSequence*> Land(bool fails = false, bool has_nan = false) {
    auto [step, drawn] = std::move(flights_.front());
    flights_.pop_front();
    std::vector<TokenSequence*> alive;
    for (const Row& row : step.rows) {
      if (!row.sequence->has_ended() && !row.proposed) alive.push_back(row.sequence.get());
    }
    if (fails) std::ranges::for_each(alive, [this](auto* each) { scheduler.Remove(*each); });
    if (has_nan) drawn.back() = kNoToken;
    scheduler.Complete(step, drawn);
    std::erase_if(alive, [](const TokenSequence* each) { return !each->has_ended(); });
    return alive;
  }

  // As after a fault in the data of one of the oldest step's sequences.
  void Retry() {
    scheduler.Suspect(flights_.front().first);
    for (const auto& [step, drawn] : std::exchange(flights_, {})) scheduler.Undo(step);
  }

  void RunToTheEnd() {
    while (Launch() != nullptr || in_flight() > 0) {
      Launch();
      Land();
    }
  }

  size_t in_flight() const { return flights_.size(); }

  StepScheduler scheduler;

 private:
  void CheckLimits(const ModelStep& step) const {
    int64_t tokens = 0;
    for (const Row& row : step.rows) tokens += row.count;
    EXPECT_LE(tokens, options_.max_tokens);
    EXPECT_LE(std::ssize(step.rows), options_.max_batch);
    EXPECT_TRUE(std::ranges::is_partitioned(step.rows, [](auto& row) { return row.count == 1; }));
  }

  TokenId Run(const Row& row) {
    const TokenSequence& sequence = *row.sequence;
    const auto slot = [&](int64_t position) -> std::pair<uint64_t, TokenId>& {
      const PageId page = sequence.pages.at(position / options_.page_size);
      EXPECT_LT(page, options_.pages);
      return pool_[page * options_.page_size + position % options_.page_size];
    };
    uint64_t digest = Digest(sequence.tenant, {});
    TokenId token = 0;
    for (int64_t position = 0; position < row.end(); ++position) {
      if (position < row.begin) {
        digest = Mix(digest, slot(position).second);
        if (slot(position).first != digest) ADD_FAILURE() << "keys of another prefix or tenant";
        continue;
      }
      token = row.source_row ? drawn_.at(*row.source_row)
              : row.proposed ? *row.proposed
                             : sequence.tokens.at(position);
      slot(position) = {digest = Mix(digest, token), token};
    }
    return Draw(digest, token);
  }

  const StepScheduler::Options options_;
  std::map<int64_t, std::pair<uint64_t, TokenId>> pool_;
  Tokens drawn_;
  std::deque<std::pair<ModelStep, Tokens>> flights_;
};

std::vector<int64_t> Counts(const ModelStep* step) {
  std::vector<int64_t> counts;
  for (const Row& row : step->rows) counts.push_back(row.count);
  return counts;
}

constexpr StepScheduler::Options kRoomy = {
    .pages = 100, .page_size = 4, .max_batch = 4, .max_tokens = 16};

TEST(StepSchedulerTest, RunningSequencesComeFirstAndGetShorterSteps) {
  Rig rig(kRoomy);
  rig.Add("a", Tokens(3, 1), 10);
  EXPECT_THAT(Counts(rig.Launch()), ElementsAre(3));
  rig.Add("a", Tokens(12, 2), 10);
  EXPECT_THAT(Counts(rig.Launch()), ElementsAre(1, 7));
  EXPECT_EQ(rig.Launch(), nullptr) << "a third step in flight";
  rig.Land();
  EXPECT_THAT(Counts(rig.Launch()), ElementsAre(1, 5));
}

TEST(StepSchedulerTest, StepsTakeTheWholeBudgetOnceAQueueHasBuiltUp) {
  Rig rig(kRoomy);
  rig.Add("a", Tokens(3, 1), 10);
  rig.Launch();
  for (int i = 0; i < 2; ++i) rig.Add("a", Tokens(20, i), 10);
  EXPECT_THAT(Counts(rig.Launch()), ElementsAre(1, 15));
}

TEST(StepSchedulerTest, SuspectsRunInHalvesUntilOneIsAlone) {
  Rig rig(kRoomy);
  for (int i = 1; i <= 4; ++i) rig.Add("a", Tokens(i + 1, i), 10);
  EXPECT_THAT(Counts(rig.Launch()), ElementsAre(2, 3, 4, 5));
  rig.Retry();
  EXPECT_THAT(Counts(rig.Launch()), ElementsAre(2, 3));
  EXPECT_EQ(rig.Launch(), nullptr) << "the next step depends on how this one ends";
  rig.Land();
  EXPECT_THAT(Counts(rig.Launch()), ElementsAre(4));
  rig.Land(/*fails=*/true);
  EXPECT_THAT(Counts(rig.Launch()), ElementsAre(5));
  rig.Land();
  EXPECT_THAT(Counts(rig.Launch()), ElementsAre(1, 1, 1));
}

TEST(StepSchedulerTest, ALongPromptDoesNotHoldUpAnotherTenant) {
  Rig rig(kRoomy);
  rig.Add("a", Tokens(200, 1), 1);
  rig.Add("a", Tokens(5, 3), 1);
  rig.Add("b", Tokens(5, 2), 1);
  EXPECT_THAT(Counts(rig.Launch()), ElementsAre(5, 11));
}

TEST(StepSchedulerTest, ATenantThatFillsTheBatchMakesRoomForAnother) {
  Rig rig(kRoomy);
  for (int i = 0; i < 6; ++i) rig.Add("a", {i}, 50);
  rig.Launch();
  rig.Land();
  std::vector<std::shared_ptr<TokenSequence>> late;
  for (int i = 0; i < 3; ++i) late.push_back(rig.Add("b", {i}, 50));
  for (int step = 0; step < 10; ++step) {
    rig.Launch();
    rig.Land();
  }
  EXPECT_EQ(late[0]->length(), 11);
  EXPECT_EQ(late[1]->length(), 11);
  EXPECT_EQ(late[2]->state, State::kWaiting);
  EXPECT_EQ(rig.scheduler.stats().preemptions, 2);
}

TEST(StepSchedulerTest, OnlyItsOwnTenantFindsAPrefix) {
  Rig rig(kRoomy);
  const Tokens prompt(12, 1);
  rig.Add("a", prompt, 1);
  rig.RunToTheEnd();
  const auto again = rig.Add("a", prompt, 1);
  const auto stranger = rig.Add("b", prompt, 1);
  rig.RunToTheEnd();
  EXPECT_EQ(again->cached_tokens, 8) << "its last token must be computed";
  EXPECT_EQ(stranger->cached_tokens, 0);
}

TEST(StepSchedulerTest, SequencesThatDoNotFitTogetherFinishInTurn) {
  Rig rig({.pages = 8, .page_size = 4, .max_batch = 4, .max_tokens = 16});
  std::vector<std::shared_ptr<TokenSequence>> sequences;
  for (int i = 0; i < 4; ++i) sequences.push_back(rig.Add(i % 2 ? "a" : "b", {i}, 32));
  rig.RunToTheEnd();
  for (int i = 0; i < 4; ++i) EXPECT_EQ(sequences[i]->tokens, Alone(i % 2 ? "a" : "b", {i}, 33));
  EXPECT_GT(rig.scheduler.stats().preemptions, 0);
}

TEST(PromptLookupTest, ProposesWhatFollowedTheLongestRepeat) {
  const PromptLookup lookup;
  EXPECT_THAT(lookup.Propose(Tokens{1, 2, 3, 4, 7, 8, 9, 2, 3, 4, 5, 1, 2, 3, 4}),
              ElementsAre(7, 8, 9, 2));
  EXPECT_THAT(lookup.Propose(Tokens{1, 2, 1, 2, 1}), ElementsAre(2, 1, 2));
  EXPECT_THAT(lookup.Propose(Tokens{1, 2, 3, 1, 2}), ElementsAre());
}

TEST(PromptLookupTest, NeedsALongerRepeatUntilItsGuessesHavePaidForThemselves) {
  PromptLookup lookup;
  const Tokens short_repeat = {1, 2, 3, 4, 5, 1, 2, 3};
  for (int i = 0; i < 3; ++i) lookup.Learn(/*was_right=*/false);
  EXPECT_THAT(lookup.Propose(short_repeat), ElementsAre());
  EXPECT_EQ(lookup.Propose(Tokens{1, 2, 3, 4, 5, 6, 7, 1, 2, 3, 4, 5, 6}).size(), 6);
  lookup.Learn(/*was_right=*/true);
  EXPECT_THAT(lookup.Propose(short_repeat), ElementsAre(4, 5, 1));
}

// Random arrivals, cancels and failures, in caches from barely large enough to ample.
class Simulation {
 public:
  explicit Simulation(int seed) : random_(seed), options_(RandomOptions()), rig_(options_) {}

  StepScheduler::Stats Run(int arrivals) {
    while (arrivals > 0 || !open_.empty() || rig_.in_flight() > 0) {
      if (arrivals > 0 && Between(0, 3) == 0) {
        for (int64_t burst = Between(1, 4); burst > 0; --burst, --arrivals) Arrive();
      }
      if (!open_.empty() && Between(0, 30) == 0) Cancel();
      if (rig_.Launch() == nullptr && rig_.in_flight() == 0 && !open_.empty()) {
        ADD_FAILURE() << "nothing runs, though sequences wait";
        break;
      }
      if (rig_.in_flight() == 0 || Between(0, 2) == 0) continue;
      if (Between(0, 50) == 0) {
        rig_.Retry();
        continue;
      }
      for (TokenSequence* ended : rig_.Land(Between(0, 200) == 0, Between(0, 200) == 0))
        End(*ended);
    }
    return rig_.scheduler.stats();
  }

 private:
  int64_t Between(int64_t low, int64_t high) {
    return low + static_cast<int64_t>(random_() % (high - low + 1));
  }

  StepScheduler::Options RandomOptions() {
    const int64_t max_batch = Between(1, 12);
    return {.pages = Between(1, 40),
            .page_size = Between(1, 5),
            .max_batch = max_batch,
            .max_tokens = max_batch + Between(0, 20),
            .speculation_rows = Between(0, 1) * 8};
  }

  void Arrive() {
    const int64_t room = std::min<int64_t>(options_.pages * options_.page_size, 40) + 1;
    const int64_t length = Between(1, room - 1);
    Tokens prompt = Alone("shared", {static_cast<TokenId>(Between(0, 2))}, length);
    prompt[Between(0, length - 1)] = static_cast<TokenId>(Between(0, kVocabulary - 1));
    const auto sequence = rig_.Add(std::string(1, static_cast<char>('a' + Between(0, 2))), prompt,
                                   Between(1, room - length));
    sequence->reads_history = Between(0, 9) == 0;
    if (Between(0, 3) == 0) sequence->stop_tokens = {0};
    open_.emplace(sequence->arrival, std::pair(sequence, std::move(prompt)));
  }

  void Cancel() {
    const auto chosen = std::next(open_.begin(), Between(0, std::ssize(open_) - 1))->second.first;
    rig_.scheduler.Remove(*chosen);
    End(*chosen);
  }

  void End(const TokenSequence& sequence) {
    const auto entry = open_.extract(sequence.arrival);
    ASSERT_TRUE(entry) << "it ended twice";
    const Tokens& prompt = entry.mapped().second;
    EXPECT_EQ(sequence.tokens, Alone(sequence.tenant, prompt, sequence.tokens.size()));
    const int64_t stops =
        std::ranges::count_if(std::span(sequence.tokens).subspan(prompt.size()),
                              [&](TokenId token) { return sequence.stop_tokens.contains(token); });
    EXPECT_EQ(stops, sequence.state == State::kStopped ? 1 : 0);
    EXPECT_TRUE(sequence.state != State::kAtLength || sequence.length() == sequence.final_length);
  }

  std::mt19937_64 random_;
  const StepScheduler::Options options_;
  Rig rig_;
  std::map<int64_t, std::pair<std::shared_ptr<TokenSequence>, Tokens>> open_;
};

TEST(StepSchedulerTest, EverySequenceEndsOnceWithItsOwnTokensAndNoPageIsLost) {
  StepScheduler::Stats sums;
  for (int seed = 0; seed < 100 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    const StepScheduler::Stats stats = Simulation(seed).Run(/*arrivals=*/100);
    EXPECT_EQ(stats.held_tokens + stats.running + stats.waiting, 0);
    sums.preemptions += stats.preemptions;
    sums.cached_tokens += stats.cached_tokens;
    sums.proposed_tokens += stats.proposed_tokens;
    sums.accepted_tokens += stats.accepted_tokens;
  }
  EXPECT_GT(sums.preemptions, 100);
  EXPECT_GT(sums.cached_tokens, 1000);
  EXPECT_GT(sums.accepted_tokens, 1000);
  EXPECT_GT(sums.proposed_tokens, sums.accepted_tokens + 1000);
}

}  // namespace
}  // namespace kernelwire
