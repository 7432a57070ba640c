#include "server/engine/generate/cache_layout.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <utility>

#include "absl/strings/str_format.h"
#include "graph/validate/fault.h"

namespace kernelwire {
namespace {

// A CPU is too slow to fill more, and its memory is shared with other programs.
constexpr int64_t kCpuCacheBytes = int64_t{1} << 30;

ResidentTensor Described(DataType type, std::vector<int64_t> dims) {
  const int64_t elements = std::reduce(dims.begin(), dims.end(), int64_t{1}, std::multiplies());
  return {.type = type, .dims = std::move(dims), .elements = elements};
}

}  // namespace

absl::StatusOr<std::vector<ResidentTensor>> LayOutCache(const Contract& contract, DeviceKind device,
                                                        int64_t room_bytes) {
  std::vector<ResidentTensor> tensors;
  tensors.push_back(Described(DataType::kInt32, {contract.max_batch + 1}));
  tensors.push_back(Described(contract.logits_type, {contract.max_batch, contract.vocabulary}));
  for (const ResidentTensor& tensor : tensors) room_bytes -= tensor.size_bytes();

  // Each count leaves out the spare page, to which the padding of a step writes.
  const auto pages_for = [&](int64_t tokens) { return (tokens - 1) / contract.page_size + 1; };
  const int64_t most = contract.max_pool_pages - 1;
  const int64_t longest = pages_for(contract.max_length);
  int64_t pages =
      std::min({room_bytes / contract.page_bytes() - 1, most, longest * contract.max_batch});
  if (device == DeviceKind::kCpu) {
    pages = std::min(pages, std::max(longest, kCpuCacheBytes / contract.page_bytes()));
  }
  if (contract.cache_tokens > 0) pages = pages_for(contract.cache_tokens);

  if (pages > most) {
    return Refuse(Reason::kInvalidValue, "generation.cache_tokens",
                  absl::StrFormat("generation.cache_tokens is %d, which is %d pages; the pools may "
                                  "have %d",
                                  contract.cache_tokens, pages, most));
  }
  if (pages < 1) {
    return Refuse(Reason::kOutOfMemory, "",
                  absl::StrFormat("the KV cache needs at least two pages of %d bytes, and %d bytes "
                                  "are left for it",
                                  contract.page_bytes(), std::max<int64_t>(room_bytes, 0)));
  }
  for (const Contract::Pool& pool : contract.pools) {
    std::vector<int64_t> dims = pool.page_dims;
    dims.insert(dims.begin(), pages + 1);
    tensors.push_back(Described(pool.type, std::move(dims)));
  }
  return tensors;
}

}  // namespace kernelwire
