#pragma once

// The launches of a mixture of experts on sm_90a. docs/expert-kernels.md explains them.
//
//   route ─▶ product with a gate ─▶ product ─▶ weighted sum
//
// A grouped matmul by itself is just a route and a product. Strides count elements.

#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstdint>
#include <optional>

#include "base/swish_gate.h"
#include "kernels/common/data_fault.h"
#include "kernels/common/matmul.h"
#include "kernels/cuda/hopper/launch.h"
#include "kernels/cuda/matmul/hopper/linear.h"

namespace kernelwire::cuda::hopper {

inline constexpr int kMaxExperts = 1024;
inline constexpr int64_t kMaxExpertK = int64_t{1} << 20;

// The most pairs in a tile. Short tiles keep many weights in flight, and tall ones feed the tensor
// cores. Zero points leave fewer registers for accumulators.
constexpr int TileRows(DataType weight_type, bool is_tall) {
  if (!is_tall) return 16;
  return weight_type == DataType::kInt4 || weight_type == DataType::kInt8 ? 128 : 160;
}

// An expert's range of the sorted pairs, and the first of the tiles that they are cut into.
struct alignas(16) PairRange {
  int32_t expert;
  int32_t begin;
  int32_t rows;
  int32_t first_tile;
};

// The (token, slot) pairs in order of their experts. A route writes them, and products read them.
struct SortedPairs {
  // Up to this mean, most experts fit one short tile, and so have their weights read once.
  static constexpr int kMostShortRows = 12;
  static constexpr int kMaxProducts = 2;
  static constexpr int kScratchWordsPerPair = sizeof(PairRange) / sizeof(int32_t) + 3;

  SortedPairs() = default;
  // `scratch` is aligned to 16 bytes, and also has a word for each product.
  SortedPairs(int64_t tokens, int64_t slots, int64_t experts, DataType weight_type, void* scratch)
      : tokens(static_cast<int32_t>(tokens)),
        slots(static_cast<int32_t>(slots)),
        experts(static_cast<int32_t>(experts)),
        tile_rows(TileRows(weight_type, /*is_tall=*/tokens * slots > kMostShortRows * experts)),
        max_tiles(std::min(size(), this->experts + size() / tile_rows)),
        tiles(static_cast<PairRange*>(scratch)),
        pairs(reinterpret_cast<int32_t*>(tiles + size())),
        chosen(pairs + size()),
        items_done(reinterpret_cast<uint32_t*>(chosen + size())),
        items_taken(items_done + size()) {}

  KW_HOST_DEVICE int32_t size() const { return tokens * slots; }

  int32_t tokens = 0;
  int32_t slots = 0;
  int32_t experts = 0;
  int32_t tile_rows = 0;
  int32_t max_tiles = 0;       // That any ids could need, so that no launch depends on data.
  PairRange* tiles = nullptr;  // By tile. Those left over have no rows.
  int32_t* pairs = nullptr;    // Each is token * slots + slot.
  int32_t* chosen = nullptr;   // By pair: its expert, on the way from a top-k to the sort.
  // A route clears these.
  uint32_t* items_done = nullptr;   // Of the first product, by the place where a short tile begins.
  uint32_t* items_taken = nullptr;  // By product.
};

// A row of 16-bit numbers for each pair, which starts on a multiple of 16 bytes.
struct PairRows {
  KW_HOST_DEVICE int64_t OffsetOf(uint32_t pair, uint32_t slots) const {
    return pair / slots * token_stride + pair % slots * slot_stride;
  }

  void* data = nullptr;
  int64_t token_stride = 0;
  int64_t slot_stride = 0;
};

// Chooses each token's experts as top-k does, from one row of logits.
struct TopExperts {
  static constexpr int kMaxSlots = 32;
  static constexpr int kMaxExperts = 512;

  Rows logits;
  bool softmax = false;      // Whether the weights are the softmax of the chosen logits, or those.
  float* weights = nullptr;  // By pair.
};

// Copies the rows of a into the order along K that the weights need: see interleave.cuh.
struct RowCopy {
  PairRows from;
  DataType type = DataType::kUnset;
  int32_t slots = 1;  // That have a row of their own.
  int32_t k = 0;
  int32_t weight_bits = 0;
  RowNorm norm;        // An RMS norm with a scale, of a row that the slots share.
  void* to = nullptr;  // Contiguous. Null for no copy.
};

struct Route {
  std::optional<TopExperts> top;
  TensorRef ids;  // [tokens, slots]. Read only without `top`.
  FaultSink faults;
  RowCopy copy;
};

cudaError_t LaunchRoute(const Route& route, const SortedPairs& sorted, const Launch& launch);

struct GroupedProduct {
  DataType type = DataType::kUnset;  // Of a and c.
  PairRows a;                        // Interleaved if b is quantized. It spans under 64 GiB.
  // [experts, k, n], as grouped.h asks, but not E5M2. FP4 has E8M0 scales in blocks of 32, and
  // INT4 16-bit ones. Its tables span under 2^30 elements.
  ScaledTensor b;
  TensorRef bias;  // [experts, n], of float32 or 16 bits, or absent.
  // It combines the two halves of the columns. Its result is interleaved if b is quantized, since
  // it is for a second product with weights of the same type.
  std::optional<SwishGate> gate;
  Rows c;  // By pair. Rows start and end on multiples of 16 bytes.
  // Among the products that follow one route, back to back. A second waits for the rows of its a,
  // which must be the c of a first with a gate.
  int number = 0;
  // No earlier kernel of the call writes b or the bias, so they can be fetched while one still
  // runs.
  bool weights_are_constant = false;
};

template <DataType kType>
cudaError_t LaunchGroupedProduct(const GroupedProduct& product, const SortedPairs& sorted,
                                 const Launch& launch);

// y[token] = the sum over its slots, in order, of x[pair] * weights[pair], + residual[token].
// All but the weights have one 16-bit type, and rows that start and end on multiples of 16 bytes.
struct WeightedSum {
  int32_t tokens = 0;
  int32_t slots = 0;
  int32_t columns = 0;
  Rows x;
  Rows weights;   // A row for each token.
  Rows residual;  // Optional.
  Rows y;
};

cudaError_t LaunchWeightedSum(const WeightedSum& sum, const Launch& launch);

// A product for one token. It needs no route, since its blocks each repeat the choice. With a gate
// it is a layer's first product, and c has a row for each slot. Without, it is the second and the
// weighted sum, and c is one row.
struct ExpertGemv {
  static constexpr int kMaxSlots = TopExperts::kMaxSlots;

  // Whether shared memory has room for the rows of a, padded, and for a norm's scale.
  static constexpr bool Holds(int64_t rows, int64_t k) {
    return std::max<int64_t>(rows, 2) * RoundUp(k, 512) <= 64 * 1024;
  }

  GroupedProduct product;  // Nothing is interleaved.
  int32_t slots = 0;
  RowNorm norm;                   // An RMS norm with a scale, of a row that the slots share.
  std::optional<TopExperts> top;  // Its weights are not written.
  TensorRef ids;                  // Like `weights`, read only without `top`.
  Rows weights;
  FaultSink faults;
  Rows residual;  // Optional.
};

cudaError_t LaunchExpertGemv(const ExpertGemv& gemv, const Launch& launch);

}  // namespace kernelwire::cuda::hopper
