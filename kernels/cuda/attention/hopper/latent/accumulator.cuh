#pragma once

#include <cstdint>

#include "kernels/cuda/attention/hopper/epilogue.cuh"
#include "kernels/cuda/attention/hopper/latent/output.cuh"
#include "kernels/cuda/attention/hopper/latent/shared.cuh"
#include "kernels/cuda/hopper/wgmma.cuh"

namespace kernelwire::cuda::hopper::latent {

// A warpgroup that computes p x v for half of the output's columns. Those leave it few registers,
// so the scorer does all its thinking.
template <DataType kType>
class OutputAccumulator {
 public:
  CUTE_DEVICE OutputAccumulator(const Arguments& arguments, Shared& shared, int index)
      : arguments_(arguments), shared_(shared), first_column_(index * kAccumulatorColumns) {}

  CUTE_DEVICE void Attend(const Segment& segment) {
#pragma unroll 1
    for (int stages = QueryStages(arguments_, segment.item); stages > 0; --stages) {
      AwaitScorer();
      shared_.ring.Release(at_);
    }
    Output output;
    for (auto& part : output) part.Clear();
#pragma unroll 1
    for (int block = 0; block < segment.blocks; ++block) {
      AwaitScorer();
      const float upper = shared_.rescale[at_.stage][RowOf(0)];
      const float lower = shared_.rescale[at_.stage][RowOf(1)];
      if (__any_sync(~0U, upper != 1 || lower != 1)) {
        for (auto& part : output) part.Scale(upper, lower);
      }
      for (auto& part : output) part.Pin();
#pragma unroll
      for (int i = 0; i < kProducts; ++i) {
        StartProduct<kType, Major::MN>(output[i], /*accumulate=*/true,
                                       shared_.probabilities[at_.stage],
                                       shared_.stages[at_.stage].Columns<kProductColumns>(
                                           first_column_ + i * kProductColumns));
      }
      for (auto& part : output) AwaitProduct<0>(part);
      shared_.ring.Release(at_);
    }
    Write(output);
  }

 private:
  // ptxas refuses a wider product in a kernel whose threads start with 128 registers.
  static constexpr int kProductColumns = 128;
  static constexpr int kProducts = kAccumulatorColumns / kProductColumns;
  using Output = Accumulator<kProductColumns>[kProducts];

  CUTE_DEVICE void AwaitScorer() { Barrier::wait(&shared_.scored[at_.stage], at_.lap); }

  CUTE_DEVICE void Write(Output& output) {
    shared_.finished.Wait(finished_at_);
    const int first_column = first_column_ + Lane() % 4 * 8;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint16_t* const row = shared_.destinations[RowOf(half)];
      if (__all_sync(~0U, row == nullptr)) continue;
      const float factor = shared_.factors[RowOf(half)];
      const int columns = row != nullptr ? arguments_.params.v_head_dim - first_column : 0;
#pragma unroll
      for (int column = 0; column < kAccumulatorColumns; column += 32) {
        auto& part = output[column / kProductColumns];
        uint32_t words[4];
#pragma unroll
        for (int word = 0; word < 4; ++word) {
          const int i = column % kProductColumns / 2 + word * 4 + half * 2;
          words[word] = Normalize<kType>(part[i], part[i + 1], factor);
        }
        const uint4 unit = TransposeQuad(words);
        if (column < columns) *reinterpret_cast<uint4*>(row + first_column + column) = unit;
      }
    }
    __syncwarp();
    shared_.finished.Release(finished_at_);
  }

  const Arguments& arguments_;
  Shared& shared_;
  int first_column_;
  Cursor at_;
  Pipeline<1>::Cursor finished_at_;
};

}  // namespace kernelwire::cuda::hopper::latent
