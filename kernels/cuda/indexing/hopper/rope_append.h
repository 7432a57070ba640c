#pragma once

// What comes between the QKV projection and attention, in one launch:
//
//   y = rope(rms_norm(x) * norm_scale), for each head
//
// and up to two cache appends, of heads of y or of other values. Each part is optional. All tensors
// have one row for each token. Their heads start on a multiple of 16 bytes. Strides count elements.

#include <cuda_runtime_api.h>

#include <array>
#include <cstdint>

#include "base/data_type.h"
#include "kernels/common/data_fault.h"
#include "kernels/cuda/hopper/launch.h"

namespace kernelwire::cuda::hopper {

struct RopeAppend {
  // A thread takes this many elements of a head, and a head is within a warp.
  static constexpr int kThreadElements = 16;
  static constexpr int kMaxHeadDim = 32 * kThreadElements;

  struct Heads {
    void* data = nullptr;
    int64_t token_stride = 0;
    int64_t head_stride = 0;
  };
  struct Indices {
    const int32_t* data = nullptr;
    int64_t stride = 0;
  };

  // As kernels/common/indexing/rope.h defines it.
  struct Rotation {
    int heads = 0;
    Heads x;
    Heads y;
    bool normalizes = false;
    float epsilon = 0;
    Heads norm_scale;  // Optional.

    Indices positions;  // By token. Without them, the tokens cycle through the tables' rows.
    Heads cos;          // A row for each position. The head strides are not used.
    Heads sin;
    bool has_float32_tables = false;  // Otherwise they have x's type.
    int64_t table_rows = 0;
    int pairs = 0;  // Twice this is a multiple of kThreadElements.
    bool interleaved = false;
    FaultSink faults;
  };

  // As kernels/common/indexing/cache_append.h defines it without lengths or ragged values.
  struct Append {
    // A token's heads are numbered from those of y on, through the appends that have `values`.
    int first_head = 0;
    int heads = 0;
    Heads values;  // Null for heads of y.

    Heads cache;                             // Its token stride goes from slot to slot.
    DataType cache_type = DataType::kUnset;  // That of the values, E4M3 or E5M2.
    int64_t outer_stride = 0;                // From one page, or one sequence, to the next.
    const float* scales = nullptr;           // Optional, and only for FP8. By head.
    int64_t scale_stride = 0;

    int sequence_tokens = 1;
    Indices starts;      // By sequence.
    Indices page_table;  // Likewise. Optional.
    int64_t page_stride = 0;
    int capacity = 0;  // The rows that one sequence can have in the cache.
    int pages = 0;
    int page_size = 0;
    FaultSink faults;
  };

  DataType type = DataType::kUnset;  // Float16 or bfloat16.
  int64_t tokens = 0;                // From 1 to INT32_MAX.
  int heads = 0;                     // All that a token has.
  int head_dim = 0;                  // A multiple of kThreadElements.
  // No earlier kernel of the call writes an index or a table, so they can be read while those run.
  bool tables_are_constant = false;
  Rotation rotation;
  std::array<Append, 2> appends;
};

cudaError_t LaunchRopeAppend(const RopeAppend& args, const Launch& launch);

}  // namespace kernelwire::cuda::hopper
