#include "graph/ir/host_tensor.h"

#include <cstdint>
#include <functional>
#include <numeric>
#include <string>
#include <utility>
#include <vector>

#include "base/element.h"

namespace kernelwire {

HostTensor HostTensor::FromNumbers(DataType type, std::vector<int64_t> dims,
                                   const std::vector<double>& numbers) {
  const int64_t count = std::ssize(numbers);
  std::string bytes(BytesOf(type, count), '\0');
  for (int64_t i = 0; i < count && !bytes.empty(); ++i) {
    StoreElement(bytes.data(), type, i, numbers[i]);
  }
  return {type, std::move(dims), absl::Cord(std::move(bytes))};
}

std::vector<double> HostTensor::ToNumbers() const {
  if (BitsOf(type) == 0) return {};
  const std::string aligned(bytes);
  int64_t count = std::ssize(aligned) * 8 / BitsOf(type);
  // The last byte of a narrow type may have room for one element more than there is.
  const double volume = std::accumulate(dims.begin(), dims.end(), 1.0, std::multiplies());
  if (IsSubByte(type) && volume == static_cast<double>(count - 1)) --count;

  std::vector<double> numbers(count);
  for (int64_t i = 0; i < count; ++i) numbers[i] = LoadElement<double>(aligned.data(), type, i);
  return numbers;
}

}  // namespace kernelwire
