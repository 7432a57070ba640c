#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "base/lru_cache.h"

namespace kernelwire {

using TokenId = int32_t;
using PageId = int32_t;

// Stands for a tenant, the weights and the tokens of a sequence up to the end of a page. It is a
// SHA-256, so nobody can craft a prompt that is given another prompt's pages.
using PrefixHash = std::array<unsigned char, 32>;

PrefixHash EmptyPrefixHash(std::string_view tenant, int64_t weights_version);
PrefixHash ExtendPrefixHash(const PrefixHash& parent, std::span<const TokenId> page);

// Hands out the pages of a KV cache, numbered from 0, and is their prefix cache: a full page that
// has been published can be shared, and keeps its contents after its last user for as long as its
// room is not needed. Not thread-safe.
class PagePool {
 public:
  explicit PagePool(int64_t pages) : size_(pages) {}

  int64_t size() const { return size_; }
  // The pages that no sequence holds, with or without cached contents.
  int64_t available() const { return size_ - held_; }
  bool is_held(PageId page) const { return pages_[page].users > 0; }

  // One must be available. Cached contents go last, those unused for longest first.
  PageId Allocate();
  // Adds a user to a page that Find gave.
  void Share(PageId page);
  void Release(PageId page);

  // For a held page that will not be written again. Of two with the same hash, the first stays.
  void Publish(PageId page, const PrefixHash& hash);
  std::optional<PageId> Find(const PrefixHash& hash) const;

 private:
  struct State {
    int64_t users = 0;
    std::optional<PrefixHash> hash;
  };

  const int64_t size_;
  int64_t held_ = 0;
  std::vector<State> pages_;  // Those that have ever been used.
  std::vector<PageId> free_;
  LruCache<PageId, PageId> evictable_;
  absl::flat_hash_map<PrefixHash, PageId> published_;
};

}  // namespace kernelwire
