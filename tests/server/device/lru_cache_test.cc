#include "base/lru_cache.h"

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace kernelwire {
namespace {

using ::testing::ElementsAre;
using ::testing::Pointee;

class LruCacheTest : public ::testing::Test {
 protected:
  LruCacheTest() {
    cache_.Insert("a", 1, /*weight=*/100);
    cache_.Insert("b", 2, /*weight=*/20);
    cache_.Insert("c", 3, /*weight=*/3);
  }

  std::vector<int> EvictAll() {
    std::vector<int> values;
    while (!cache_.empty()) values.push_back(cache_.PopOldest());
    return values;
  }

  LruCache<std::string, int> cache_;
};

TEST_F(LruCacheTest, AFoundEntryIsEvictedLast) {
  EXPECT_THAT(cache_.Find("a"), Pointee(1));
  EXPECT_EQ(cache_.oldest(), 2);
  EXPECT_THAT(EvictAll(), ElementsAre(2, 3, 1));
}

TEST_F(LruCacheTest, APeekOrAMissLeavesTheOrderAlone) {
  EXPECT_THAT(cache_.Peek("a"), Pointee(1));
  EXPECT_EQ(cache_.Peek("d"), nullptr);
  EXPECT_EQ(cache_.Find("d"), nullptr);
  EXPECT_THAT(EvictAll(), ElementsAre(1, 2, 3));
}

TEST_F(LruCacheTest, ARemovedKeyIsAbsentAndMayComeBack) {
  EXPECT_EQ(cache_.Pop("b"), 2);
  EXPECT_EQ(cache_.PopOldest(), 1);
  EXPECT_EQ(cache_.Find("a"), nullptr);
  EXPECT_EQ(cache_.Find("b"), nullptr);
  cache_.Insert("a", 4);
  EXPECT_THAT(EvictAll(), ElementsAre(3, 4));
}

TEST_F(LruCacheTest, TheWeightFollowsTheEntries) {
  EXPECT_EQ(cache_.weight(), 123);
  cache_.Find("b");
  cache_.ReweighNewest(50);
  EXPECT_EQ(cache_.weight(), 153);
  cache_.Pop("b");
  EXPECT_EQ(cache_.weight(), 103);
  EvictAll();
  EXPECT_EQ(cache_.weight(), 0);
}

TEST_F(LruCacheTest, ValuesStayInPlaceWhileTheCacheGrowsAndMoves) {
  LruCache<int, std::unique_ptr<int>> cache;
  const std::unique_ptr<int>* first = &cache.Insert(0, std::make_unique<int>(7));
  for (int key = 1; key < 1000; ++key) cache.Insert(key, nullptr);
  LruCache<int, std::unique_ptr<int>> moved = std::move(cache);
  EXPECT_EQ(moved.size(), 1000);
  EXPECT_EQ(moved.Find(0), first);
  EXPECT_THAT(moved.Pop(0), Pointee(7));
}

}  // namespace
}  // namespace kernelwire
