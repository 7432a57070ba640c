#pragma once

#include <optional>

#include "absl/time/time.h"
#include "kernelwire/v1/error.pb.h"

namespace kernelwire::client {

// What follows if a call runs twice. One that the server refused may always be repeated.
enum class Idempotence {
  kNone,       // It makes or changes something.
  kReadOnly,   // Nothing, but only the lease's replica can answer it.
  kStateless,  // Nothing, and any replica can answer it.
};

// Decides whether one call is repeated, and when.
class Retry {
 public:
  // No attempt starts after `deadline`, or later than `patience` after the first failure.
  Retry(Idempotence idempotence, absl::Duration patience, absl::Time deadline)
      : idempotence_(idempotence), patience_(patience), deadline_(deadline) {}

  // When to try again, if at all.
  std::optional<absl::Time> After(const v1::Error& error);

 private:
  Idempotence idempotence_;
  absl::Duration patience_;
  absl::Time deadline_;
  absl::Duration backoff_ = absl::Milliseconds(2);
};

}  // namespace kernelwire::client
