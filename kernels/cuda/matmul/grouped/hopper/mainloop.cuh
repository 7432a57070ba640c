#pragma once

// A consumer warpgroup's way along K. Its slabs of weights are the A operand, from registers, and
// the tile's rows of a are the B operand, so the accumulators hold the tile's transpose.

#include <cstdint>
#include <type_traits>

#include "kernels/cuda/matmul/grouped/hopper/config.cuh"
#include "kernels/cuda/matmul/grouped/hopper/dequantizer.cuh"
#include "kernels/cuda/tensor_core.cuh"

namespace kernelwire::cuda::hopper::grouped {

template <typename Config>
class Mainloop {
 public:
  CUTE_DEVICE Mainloop(const Arguments& arguments, Config::Shared& shared)
      : arguments_(arguments), shared_(shared) {
    const int column =
        WarpColumns<Config>::InStage(arguments.gated, 0, Lane() / 8 % 2) + Lane() % 8;
    weight_offset_ = column * kPanelBytes + (Lane() / 16 ^ Lane() % 8) * sizeof(uint4);
    row_offset_ = Lane() % 8 * kPanelBytes + (Lane() / 8 ^ Lane() % 8) * sizeof(uint4);
    asm volatile("" : "+r"(weight_offset_));  // Or every step would work them out again.
    if constexpr (!Config::kIsTall) asm volatile("" : "+r"(row_offset_));
  }

  CUTE_DEVICE void Run(const Work& work, Config::Accumulators& accumulators) {
    Converter converter(arguments_, work);
    for (auto& slab : accumulators) slab.Clear();
    RunAtLeast<Config::kRowStep>(work.rows, converter, accumulators);
    if constexpr (Converter::kDivisor != 1) {
      for (auto& slab : accumulators) slab.Scale(Converter::kDivisor, Converter::kDivisor);
    }
  }

 private:
  static constexpr int kSlabs = Config::kSlabs;
  static constexpr int kSteps = Config::kRowStageSteps;
  using Operand = RegisterTile<Config::kType, kStepK>;

  struct Copier {
    static constexpr bool kMayBeNarrow = false;
    static constexpr float kDivisor = 1;
    CUTE_DEVICE Copier(const Arguments&, const Work&) {}
    CUTE_DEVICE void Advance(uint32_t) {}
    template <bool>
    CUTE_DEVICE void Widen(const uint32_t (&words)[16], uint32_t, int, Operand& operand) const {
      ForEachIndex<16>([&](int i) { operand.words[i] = words[i]; });
    }
  };
  using Converter = std::conditional_t<Config::kIsQuantized, Dequantizer<Config>, Copier>;

  // The height is a part of the instructions, so each has a loop of its own. A turn of it is one
  // stage of rows.
  template <int kHeight>
  CUTE_DEVICE void RunAtLeast(int rows, Converter& converter, Config::Accumulators& accumulators) {
    if constexpr (kHeight < Config::kRows) {
      if (rows > kHeight) {
        return RunAtLeast<kHeight + Config::kRowStep>(rows, converter, accumulators);
      }
    }
    uint32_t stage = 0;
#pragma unroll 1
    do {
      const uint32_t step = stage * kSteps;
      const uint32_t weight_step = step % Config::kWeightStageSteps;
      if (weight_step == 0) shared_.weight_pipeline.Wait(weights_);
      uint32_t words[kSteps * kSlabs][Config::kBits];
      ForEachIndex<kSteps * kSlabs>(
          [&](int i) { LoadWeights(weight_step + i / kSlabs, i % kSlabs, words[i]); });
      converter.Advance(step);
      if (weight_step + kSteps == Config::kWeightStageSteps)
        shared_.weight_pipeline.Release(weights_);

      const auto multiply = [&](auto is_narrow) {
        Multiply<kHeight>(step, accumulators, [&](int i, Operand& operand) {
          converter.template Widen<decltype(is_narrow)::value>(words[i], step + i / kSlabs,
                                                               i % kSlabs, operand);
        });
      };
      if constexpr (Converter::kMayBeNarrow) {
        converter.is_narrow() ? multiply(std::true_type()) : multiply(std::false_type());
      } else {
        multiply(std::false_type());
      }
      shared_.row_pipeline.Release(rows_);
    } while (++stage * kSteps < arguments_.steps);
    if (stage * kSteps % Config::kWeightStageSteps != 0) shared_.weight_pipeline.Release(weights_);
  }

  // With wgmma, the second slab is widened while the tensor cores work on the first. No product
  // outlasts the step, or ptxas would give each height's operands registers of their own. The other
  // consumer fills that gap.
  template <int kHeight, typename Widen>
    requires Config::kIsTall
  CUTE_DEVICE void Multiply(uint32_t, Config::Accumulators& accumulators, Widen widen) {
    const auto sums = [&](int slab) -> auto& {
      return reinterpret_cast<Accumulator<kHeight>&>(accumulators[slab]);
    };
    ForEachIndex<kSlabs>([&](int slab) { sums(slab).Pin(); });
    Operand operands[kSlabs];
    ForEachIndex<kSlabs>([&](int slab) {
      widen(slab, operands[slab]);
      if (slab == 0) {
        shared_.row_pipeline.Wait(rows_);
        cute::tma_store_fence();  // The rows came by cp.async.
      }
      StartProduct<Config::kType, Major::K>(sums(slab), /*accumulate=*/true, operands[slab],
                                            shared_.rows[rows_.stage][0]);
    });
    ForEachIndex<kSlabs>([&](int slab) { AwaitProduct<0>(sums(slab)); });
  }

  // With so few rows, what counts is the number of instructions. mma.sync has wgmma's layout in
  // registers, and needs no descriptors or waits.
  template <int kHeight, typename Widen>
    requires(!Config::kIsTall)
  CUTE_DEVICE void Multiply(uint32_t step, Config::Accumulators& accumulators, Widen widen) {
    shared_.row_pipeline.Wait(rows_);
    const uint32_t first = cute::cast_smem_ptr_to_uint(&shared_.rows[rows_.stage]) + row_offset_;
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      if (i == 2 && step + i >= arguments_.steps) break;  // Past the end of K, all is zero.
      uint32_t rows[kHeight / 8][8];
      ForEachIndex<kHeight / 4>([&](int j) {
        LoadMatrices(
            (first ^ j % 2 * kPanelBytes / 2) + (i * Config::kRows + j / 2 * 8) * kPanelBytes,
            &rows[j / 2][j % 2 * 4]);
      });
      Operand operand;
      widen(i, operand);
      ForEachIndex<4 * (kHeight / 8)>([&](int j) {
        const int octet = j % (kHeight / 8);
        const int k = j / (kHeight / 8);
        const uint32_t* a = &operand.words[4 * k];
        float* sums = &accumulators[0][4 * octet];
        MultiplyAdd<Config::kType>({a[0], a[1], a[2], a[3]}, rows[octet][2 * k],
                                   rows[octet][2 * k + 1], sums, sums + 2);
      });
    }
  }

  // One step of a slab's weights. Word i is the lane's quarter of unit i / 2 in half i % 2.
  CUTE_DEVICE void LoadWeights(uint32_t step, int slab, uint32_t (&words)[Config::kBits]) const {
    const uint32_t first = cute::cast_smem_ptr_to_uint(&shared_.weights[weights_.stage]) +
                           slab * WarpColumns<Config>::PerSlab(arguments_.gated) * kPanelBytes +
                           weight_offset_;
#pragma unroll
    for (int i = 0; i < Config::kBits; i += 4) {
      LoadMatrices(first ^ (step * Config::kBits + i) * 8, &words[i]);
    }
  }

  CUTE_DEVICE static void LoadMatrices(uint32_t address, uint32_t* words) {
    asm volatile("ldmatrix.sync.aligned.x4.m8n8.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(address)
                 : "memory");
  }

  const Arguments& arguments_;
  Config::Shared& shared_;
  uint32_t weight_offset_;  // In a stage, with its swizzle. Further units are an XOR away.
  uint32_t row_offset_;     // Likewise.
  Pipeline<Config::kWeightStages>::Cursor weights_;
  Pipeline<Config::kRowStages>::Cursor rows_;
};

}  // namespace kernelwire::cuda::hopper::grouped
