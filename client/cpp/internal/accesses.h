#pragma once

#include <memory>
#include <string>
#include <utility>

#include "absl/container/flat_hash_set.h"

namespace kernelwire::client {

// The resident tensors that a call reads and writes, by id.
class Accesses {
 public:
  Accesses() = default;
  // Starts from those of a bound plan, which may be many, without copying them.
  explicit Accesses(std::shared_ptr<const Accesses> bound) : bound_(std::move(bound)) {}

  Accesses& AddRead(const std::string& id);
  Accesses& AddWrite(const std::string& id);

  bool empty() const { return used_.empty() && (!bound_ || bound_->empty()); }
  bool has_writes() const { return !written_.empty() || (bound_ && bound_->has_writes()); }
  bool Uses(const std::string& id) const;
  bool Writes(const std::string& id) const;

  // Whether the order of the two calls matters: one writes a tensor that the other uses.
  bool ConflictsWith(const Accesses& other) const;

 private:
  bool WritesWhatIsUsedBy(const Accesses& other) const;

  absl::flat_hash_set<std::string> used_;
  absl::flat_hash_set<std::string> written_;
  std::shared_ptr<const Accesses> bound_;
};

}  // namespace kernelwire::client
