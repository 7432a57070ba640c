#pragma once

#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"

namespace kernelwire {

// Who sent a request.
struct Identity {
  std::string tenant;
  // Stop is requested when the token that the request came with is revoked.
  std::stop_token revoked;
};

// The bearer tokens in a file of "TENANT TOKEN" lines. It follows changes to the file: a token is
// valid while a well-formed line holds it, whatever is wrong with the others. Thread-safe.
//
// No error or log line repeats anything from the file, whose columns may be the wrong way round.
class TokenFile {
 public:
  // Refuses a file with any fault, or without a token.
  static absl::StatusOr<std::unique_ptr<TokenFile>> Open(std::string path);

  std::optional<Identity> Find(std::string_view token) const;

 private:
  struct Grant {
    std::string tenant;
    std::stop_source revocation;
  };
  // By the SHA-256 of each token, so the time that a look-up takes says nothing about the tokens.
  using Grants = absl::flat_hash_map<std::string, Grant>;

  struct Parsed {
    Grants grants;
    std::vector<std::string> faults;
  };

  explicit TokenFile(std::string path) : path_(std::move(path)) {}

  Parsed Parse(const absl::StatusOr<std::string>& content) const;
  // Revokes what `grants` lacks.
  void Replace(Grants grants);
  void Reload(const absl::StatusOr<std::string>& content);

  const std::string path_;
  mutable absl::Mutex mutex_;
  Grants grants_ ABSL_GUARDED_BY(mutex_);
  std::jthread watcher_;
};

}  // namespace kernelwire
