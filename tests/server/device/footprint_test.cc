#include "server/device/footprint.h"

#include <array>
#include <bitset>
#include <random>

#include "gtest/gtest.h"

namespace kernelwire {
namespace {

constexpr size_t kBytes = 128;

// A footprint beside a model of it with one bit for each byte.
struct Sample {
  Sample(const std::array<std::byte, kBytes>& memory, std::mt19937& random) {
    for (auto count = random() % 6; count > 0; --count) {
      const size_t size = random() % 24;
      const size_t begin = random() % (kBytes - size);
      const bool is_written = random() % 3 == 0;
      footprint.Add({&memory[begin], size}, is_written);
      for (size_t byte = begin; byte < begin + size; ++byte) {
        touched.set(byte);
        if (is_written) written.set(byte);
      }
    }
  }

  Footprint footprint;
  std::bitset<kBytes> touched;
  std::bitset<kBytes> written;
};

TEST(FootprintTest, ConflictsExactlyWhenOneWritesAByteThatTheOtherTouches) {
  const std::array<std::byte, kBytes> memory{};
  std::mt19937 random(1);
  for (int turn = 0; turn < 5000; ++turn) {
    const Sample a(memory, random);
    const Sample b(memory, random);
    ASSERT_EQ(a.footprint.ConflictsWith(b.footprint),
              ((a.written & b.touched) | (b.written & a.touched)).any())
        << turn;
    ASSERT_EQ(a.footprint.has_writes(), a.written.any()) << turn;
  }
}

}  // namespace
}  // namespace kernelwire
