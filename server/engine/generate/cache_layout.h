#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "server/device/device_info.h"
#include "server/device/resident_tensor.h"
#include "server/engine/generate/contract.h"

namespace kernelwire {

// The resident tensors that a language model needs besides its weights, by their place in a list.
enum CacheTensor : uint8_t {
  kDrawn,      // int32 [max_batch + 1]; see kDrawnTokens.
  kLogits,     // [max_batch, vocabulary].
  kFirstPool,  // The others follow.
};

// Describes those tensors, which must start as zeros. Unless the contract says how many tokens the
// pools hold, they take what `room_bytes` allows and a full batch can use.
absl::StatusOr<std::vector<ResidentTensor>> LayOutCache(const Contract& contract, DeviceKind device,
                                                        int64_t room_bytes);

}  // namespace kernelwire
