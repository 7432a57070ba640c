#include "client/cpp/internal/accesses.h"

#include <algorithm>
#include <string>

namespace kernelwire::client {

Accesses& Accesses::AddRead(const std::string& id) {
  used_.insert(id);
  return *this;
}

Accesses& Accesses::AddWrite(const std::string& id) {
  written_.insert(id);
  return AddRead(id);
}

bool Accesses::Uses(const std::string& id) const {
  return used_.contains(id) || (bound_ && bound_->Uses(id));
}

bool Accesses::Writes(const std::string& id) const {
  return written_.contains(id) || (bound_ && bound_->Writes(id));
}

bool Accesses::ConflictsWith(const Accesses& other) const {
  return WritesWhatIsUsedBy(other) || other.WritesWhatIsUsedBy(*this);
}

bool Accesses::WritesWhatIsUsedBy(const Accesses& other) const {
  return std::ranges::any_of(written_, [&](const std::string& id) { return other.Uses(id); }) ||
         (bound_ && bound_->WritesWhatIsUsedBy(other));
}

}  // namespace kernelwire::client
