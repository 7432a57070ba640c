#pragma once

#include <memory>
#include <utility>

#include "absl/status/status.h"

// A child of fork() inherits gRPC's sockets and locks, but none of its threads. If it used them, it
// would hang, or garble its parent's connections.
namespace kernelwire::client {

// OK in the process that first calls it. An error in those forked from it afterwards.
absl::Status CheckNotForked();

// As std::make_shared, but a forked child leaves the object to its parent and never destroys it.
template <typename T, typename... Arguments>
std::shared_ptr<T> MakeForkSafe(Arguments&&... arguments) {
  return std::shared_ptr<T>(new T(std::forward<Arguments>(arguments)...), [](T* object) {
    if (CheckNotForked().ok()) delete object;
  });
}

}  // namespace kernelwire::client
