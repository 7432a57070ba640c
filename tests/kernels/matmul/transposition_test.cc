#include "kernels/common/transposition.h"

#include <cstddef>
#include <cstdint>
#include <optional>
#include <random>
#include <vector>

#include "gtest/gtest.h"

namespace kernelwire {
namespace {

using Bytes = std::vector<std::byte>;

std::byte NibbleOf(const Bytes& bytes, int64_t index) {
  return bytes[index / 2] >> 4 * (index % 2) & std::byte{0xF};
}

Bytes TransposedByDefinition(const Bytes& bytes, const Matrices& shape) {
  const auto [batch, rows, columns, bits] = shape;
  const int64_t nibbles = bits / 4;
  Bytes transposed(bytes.size());
  for (int64_t to = 0; to < 2 * std::ssize(bytes); ++to) {
    const int64_t element = to / nibbles;
    const int64_t first = element / (rows * columns) * (rows * columns);
    const int64_t from = first + element % rows * columns + element / rows % columns;
    transposed[to / 2] |= NibbleOf(bytes, from * nibbles + to % nibbles) << 4 * (to % 2);
  }
  return transposed;
}

// The bytes start `offset` past an aligned address, and end with their allocation.
Bytes TransposedInPlace(Bytes bytes, const InPlaceTransposition& transposition,
                        int64_t scratch_bytes, int64_t offset) {
  Bytes scratch(scratch_bytes);
  bytes.insert(bytes.begin(), offset, std::byte{0});
  transposition.ForEachCopy(bytes.data() + offset, scratch.data(), [&](const BoxCopy& copy) {
    ASSERT_LE(copy.units * copy.unit_bits, 8 * scratch_bytes);
    for (int64_t item = 0; item < copy.items(); ++item) copy(item);
  });
  return {bytes.begin() + offset, bytes.end()};
}

TEST(TranspositionTest, MatricesOfAnySizeAreTransposedThroughASmallScratch) {
  std::mt19937 random(1);
  const auto up_to = [&](int most) { return static_cast<int64_t>(1 + random() % most); };
  int larger_than_scratch = 0;
  for (int trial = 0; trial < 1000; ++trial) {
    const Matrices shape = {up_to(3), up_to(6) * up_to(12), up_to(6) * up_to(12), 2 << up_to(4)};
    const int64_t scratch_bytes = 16 * up_to(64);
    const auto transposition = InPlaceTransposition::Of(shape, scratch_bytes);
    ASSERT_EQ(transposition.has_value(),
              InPlaceTransposition::Of(shape.Transposed(), scratch_bytes).has_value());
    if (!transposition) continue;

    Bytes bytes(shape.size_bytes());
    for (std::byte& byte : bytes) byte = static_cast<std::byte>(random());
    const int64_t offset = trial % 4 * CeilDiv(shape.element_bits, 8);
    ASSERT_EQ(TransposedInPlace(bytes, *transposition, scratch_bytes, offset),
              TransposedByDefinition(bytes, shape))
        << "trial " << trial;
    larger_than_scratch += shape.size_bytes() > shape.batch * scratch_bytes ? 1 : 0;
  }
  EXPECT_GT(larger_than_scratch, 200);
}

TEST(TranspositionTest, TheLargestWeightsOfRealModelsFit) {
  EXPECT_TRUE(InPlaceTransposition::Of({1, 5376, 262144, 16}));
  EXPECT_TRUE(InPlaceTransposition::Of({1, 1600, 50257, 16}));
  EXPECT_TRUE(InPlaceTransposition::Of({256, 7168, 4096, 4}));
}

}  // namespace
}  // namespace kernelwire
