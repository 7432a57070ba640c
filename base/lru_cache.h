#pragma once

#include <cstddef>
#include <cstdint>
#include <iterator>
#include <list>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "absl/hash/hash.h"

namespace kernelwire {

// A map that orders its entries by last use and sums their weights, such as their sizes in bytes.
// It evicts nothing by itself, since each cache has its own limits and wants to destroy values
// outside its own lock:
//
//   cache.Insert(key, value, bytes);
//   while (cache.weight() > max_bytes) evicted.push_back(cache.PopOldest());
//
// Operations take constant time, look-ups never allocate, and values never move. Not thread-safe.
template <typename Key, typename Value>
class LruCache {
 public:
  using KeyView =
      std::conditional_t<std::is_same_v<Key, std::string>, std::string_view, const Key&>;

  LruCache() = default;
  LruCache(LruCache&&) = default;
  LruCache& operator=(LruCache&&) = default;

  bool empty() const { return entries_.empty(); }
  int64_t size() const { return std::ssize(entries_); }
  int64_t weight() const { return weight_; }

  // Null if `key` is absent. Find makes the entry the newest, and Peek leaves the order alone.
  Value* Find(KeyView key) {
    const auto found = index_.find(key);
    if (found == index_.end()) return nullptr;
    entries_.splice(entries_.begin(), entries_, *found);
    return &entries_.front().value;
  }
  const Value* Peek(KeyView key) const {
    const auto found = index_.find(key);
    return found == index_.end() ? nullptr : &(*found)->value;
  }

  // Adds the newest entry. `key` must be absent.
  Value& Insert(KeyView key, Value value, int64_t weight = 1) {
    entries_.push_front({Key(key), std::move(value), weight});
    index_.insert(entries_.begin());
    weight_ += weight;
    return entries_.front().value;
  }

  // `key` must be present.
  Value Pop(KeyView key) { return Remove(*index_.find(key)); }

  // For these three, the cache must not be empty.
  const Value& oldest() const { return entries_.back().value; }
  Value PopOldest() { return Remove(std::prev(entries_.end())); }
  void ReweighNewest(int64_t weight) {
    weight_ += weight - std::exchange(entries_.front().weight, weight);
  }

 private:
  struct Entry {
    Key key;
    Value value;
    int64_t weight;
  };
  using Position = std::list<Entry>::iterator;

  // The index hashes and compares positions by their entries' keys, so each key is stored once.
  static KeyView KeyOf(KeyView key) { return key; }  // NOLINT(bugprone-return-const-ref-*)
  static KeyView KeyOf(Position position) { return position->key; }
  struct Hash {
    using is_transparent = void;  // NOLINT(readability-identifier-naming)
    size_t operator()(const auto& item) const { return absl::HashOf(KeyOf(item)); }
  };
  struct Equal {
    using is_transparent = void;  // NOLINT(readability-identifier-naming)
    bool operator()(const auto& a, const auto& b) const { return KeyOf(a) == KeyOf(b); }
  };

  Value Remove(Position position) {
    index_.erase(position);
    weight_ -= position->weight;
    Value value = std::move(position->value);
    entries_.erase(position);
    return value;
  }

  std::list<Entry> entries_;  // Newest first.
  absl::flat_hash_set<Position, Hash, Equal> index_;
  int64_t weight_ = 0;
};

}  // namespace kernelwire
