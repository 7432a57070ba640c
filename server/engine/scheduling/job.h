#pragma once

#include <cstddef>
#include <cstdint>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "server/device/footprint.h"
#include "server/device/stream_pool.h"

namespace kernelwire {

// Work for one slot, in three phases. A phase runs only if those before it succeeded.
class Job {
 public:
  struct Demands {
    StreamPool::Needs buffers;
    // The bytes that Stage and Collect go through, which decide whether a worker runs them.
    int64_t stage_bytes = 0;
    int64_t collect_bytes = 0;
    // The resident memory that it uses, which the job keeps alive.
    absl::InlinedVector<const Footprint*, 2> footprints;
    // Whether it may be launched while the pipelined jobs that it depends on still run, and wait
    // for them on the device. That leaves no gap, but it holds a slot and cannot be withdrawn.
    bool is_pipelined = false;
  };

  virtual ~Job() = default;

  virtual Demands demands() const = 0;
  // Whether Enqueue would return at once on this slot, which has its buffers. If not, a worker
  // starts the job.
  virtual bool EnqueuesQuickly(const Slot& /*slot*/) { return true; }

  // On the host, fills the slot's staging buffer.
  virtual absl::Status Stage(std::byte* /*staging*/) { return absl::OkStatus(); }
  // As the work of the slot's stream.
  virtual absl::Status Enqueue(const Slot& slot) = 0;
  // On the host, once the device has finished.
  virtual absl::Status Collect(const std::byte* /*staging*/) { return absl::OkStatus(); }
};

}  // namespace kernelwire
