#include "server/engine/generate/page_pool.h"

#include <openssl/sha.h>

#include <string>

#include "absl/strings/str_cat.h"

namespace kernelwire {
namespace {

PrefixHash Hash(std::string_view bytes) {
  PrefixHash hash;
  SHA256(reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size(), hash.data());
  return hash;
}

}  // namespace

// The first byte keeps a tenant's name from passing for a hash and tokens.
PrefixHash EmptyPrefixHash(std::string_view tenant, int64_t weights_version) {
  return Hash(absl::StrCat("t", weights_version, " ", tenant));
}

PrefixHash ExtendPrefixHash(const PrefixHash& parent, std::span<const TokenId> page) {
  std::string bytes = "p";
  bytes.append(parent.begin(), parent.end());
  bytes.append(reinterpret_cast<const char*>(page.data()), page.size_bytes());
  return Hash(bytes);
}

PageId PagePool::Allocate() {
  auto page = static_cast<PageId>(pages_.size());
  if (!free_.empty()) {
    page = free_.back();
    free_.pop_back();
  } else if (page < size_) {
    pages_.emplace_back();
  } else {
    page = evictable_.PopOldest();
    published_.erase(*pages_[page].hash);
  }
  pages_[page] = {.users = 1};
  ++held_;
  return page;
}

void PagePool::Share(PageId page) {
  if (pages_[page].users++ > 0) return;
  evictable_.Pop(page);
  ++held_;
}

void PagePool::Release(PageId page) {
  if (--pages_[page].users > 0) return;
  --held_;
  if (pages_[page].hash) {
    evictable_.Insert(page, page);
  } else {
    free_.push_back(page);
  }
}

void PagePool::Publish(PageId page, const PrefixHash& hash) {
  if (published_.try_emplace(hash, page).second) pages_[page].hash = hash;
}

std::optional<PageId> PagePool::Find(const PrefixHash& hash) const {
  const auto found = published_.find(hash);
  return found == published_.end() ? std::nullopt : std::optional(found->second);
}

}  // namespace kernelwire
