#include "tests/fuzz/graph_seeds.h"

#include <string_view>
#include <vector>

#include "tests/graph/ops/op_cases.h"

namespace kernelwire::fuzz {
namespace {

using Cases = std::vector<OpCase>;

Cases AttentionCases() {
  const std::string_view padded =
      "attention {q: 1 k: 2 v: 2 o: 90 lse: 91 q_lens: 3 kv_lens: 4 causal: true}";
  const std::string_view paged =
      "attention {q: 1 k: 2 v: 2 o: 90 page_table: 3 kv_lens: 4 causal: true}";
  const std::string_view plain = "attention {q: 1 k: 2 v: 2 o: 90 causal: true window_left: 50}";
  return {
      {padded, "[2,10*n,2,64]; [2,16*m,1,64]; int32[2]; int32[2]"},
      {padded, "[b,1,4,128]; [b,9*m,1,128]; int32[b]; int64[b]"},
      {padded, "[1,70,1,256]; [1,90,1,256]; int32[1]; int32[1]"},
      {padded, "[1,20,1,320]; [1,40,1,320]; int32[1]; int32[1]"},
      {padded, "fp8_e4m3[2,80,2,64]; fp8_e4m3[2,150,1,64]; int32[2]; int32[2]"},
      {"attention {q: 1 k: 2 v: 3 o: 90}", "[2,40,2,64]; fp8_e4m3[2,50,1,64]; [2,50,1,64]"},
      {paged, "[b,1,4,64]; [12,16,2,64]; int32[b,m]; int32[b]"},
      {paged, "[b,2,4,128]; fp8_e4m3[20,8,1,128]; int32[b,m]; int32[b]"},
      {paged, "[b,1,2,64]; [40,3,1,64]; int32[b,m]; int32[b]"},
      {paged, "[b,40,2,64]; [40,3,1,64]; int32[b,m]; int32[b]"},
      {paged, "[b,2,2,72]; fp8_e4m3[40,3,1,72]; int32[b,m]; int32[b]"},
      {paged,
       "[12*n,2,64] ragged_offset_uid: 5 ragged_offset_multiplier: 128; [12,16,1,64]; int32[3,m]; "
       "int32[3]; int32[4]"},
      {plain,
       "[12*n,2,64] ragged_offset_uid: 3 ragged_offset_multiplier: 128; "
       "[12*m,1,64] ragged_offset_uid: 4; int32[b+1]; int64[b+1]"},
      {"attention {q: 1 k: 2 v: 2 o: 90 mask: 3 q_offset: 4 alibi_slopes: 5 sinks: 5 softcap: 30 "
       "dropout: 0.1 training: true dropout_seed: 6 causal: true}",
       "[2,70,2,64]; [2,90,2,64]; bool[70,90]; int64[2]; float32[2]; int64[1]"},
      {"slice {input: 2 output: 50 ranges {axis: 3 end: 256}} |"
       "attention {q: 1 k: 2 v: 50 o: 90 page_table: 3 kv_lens: 4 causal: true}",
       "[b,2,8,320]; [12,16,1,320]; int32[b,m]; int32[b]"},
      {"attention {q: 1 k: 2 v: 2 o: 50 lse: 51 kv_lens: 3} |"
       "attention {q: 1 k: 1 v: 1 o: 52 lse: 53} |"
       "merge_attention {partial_o: [50, 52] partial_lse: [51, 53] o: 90}",
       "[2,n,2,64]; [2,50,1,64]; int32[2]"},
  };
}

Cases LinearCases() {
  const std::string_view scaled = "matmul {a: 1 b: 2 b_scale: 3 c: 90}";
  const std::string_view gated =
      "rms_norm {x: 1 scale: 2 y: 50} | matmul {a: 50 b: 3 c: 51} |"
      "slice {input: 51 output: 52 ranges {axis: 1 end: 128}} |"
      "slice {input: 51 output: 53 ranges {axis: 1 begin: 128}} |"
      "pointwise {mode: SWISH inputs: 52 output: 54} |"
      "pointwise {mode: MUL inputs: [54, 53] output: 55} | matmul {a: 55 b: 4 c: 56} |"
      "pointwise {mode: ADD inputs: [1, 56] output: 90}";
  const std::string_view two_products =
      "matmul {a: 1 b: 2 c: 50} | matmul {a: 1 b: 3 c: 51} |"
      "pointwise {mode: RELU inputs: 50 output: 52 relu_upper_clip: 6} |"
      "pointwise {mode: MUL inputs: [52, 51] output: 53} |"
      "pointwise {mode: ADD inputs: [53, 4] output: 90}";
  return {
      {scaled, "[n,256]; fp8_e4m3[256,48] strides: [1, 256]; float32[1,48]"},
      {scaled, "[n,64]; int8[64,24] strides: [1, 64]; [2,24]"},
      {scaled, "[n,64]; int8[64,24] strides: [1, 64]; [1,24]"},
      {scaled, "[3,64]; int8[64,24]; [2,24]"},
      {scaled, "[20*n,512]; int4[512,40] strides: [1, 512]; [8,40]"},
      {"matmul {a: 1 b: 2 c: 90} compute_data_type: INT64",
       "int32[2,n,20]; int64[20,9]; = data_type: INT64"},
      {scaled, "[n,256]; fp4_e2m1[256,48] strides: [1, 256]; fp8_e8m0[8,48]"},
      {"matmul {a: 1 b: 2 b_scale: 3 b_zero_point: 4 c: 90}",
       "[n,256]; int4[256,48] strides: [1, 256]; [2,48]; int4[2,48]"},
      {"matmul {a: 1 b: 2 a_scale: 3 b_scale: 3 c: 90}",
       "fp8_e4m3[48,96]; fp8_e4m3[96,80] strides: [1, 96]; float32[1]"},
      {"matmul {a: 1 b: 2 a_scale: 3 b_scale: 4 c: 90}",
       "fp8_e4m3[n,256]; fp8_e4m3[256,128] strides: [1, 256]; float32[n,2]; float32[2,1]"},
      {"matmul {a: 1 b: 2 c: 50} | pointwise {mode: ADD inputs: [50, 3] output: 51} |"
       "pointwise {mode: SWISH inputs: 51 output: 90}",
       "[16800,8]; [8,8] strides: [1, 8]; [8]"},
      {"layer_norm {x: 1 scale: 2 bias: 2 y: 50} | matmul {a: 50 b: 3 c: 51} |"
       "pointwise {mode: ADD inputs: [51, 4] output: 52} |"
       "pointwise {mode: GELU_TANH inputs: 52 output: 90}",
       "[n,128]; [128]; [128,72] strides: [1, 128]; [72]"},
      {gated, "[n,64]; [64]; [64,256] strides: [1, 64]; [128,64] strides: [1, 128]"},
      {gated, "[3*n,64]; [64]; [64,256] strides: [1, 64]; [128,64] strides: [1, 128]"},
      {two_products, "[n,128]; [128,40] strides: [1, 128]; [128,40] strides: [1, 128]; [n,40]"},
      // Few elements, but a tile for every multiprocessor.
      {two_products, "[1050*n,8]; [8,8] strides: [1, 8]; [8,8] strides: [1, 8]; [1050*n,8]"},
  };
}

Cases ExpertCases() {
  return {
      {"top_k {x: 1 values: 91 indices: 50 k: 3} | grouped_matmul {a: 2 b: 3 groups: 50 c: 90}",
       "[9*n,6]; [9*n,1,72]; [6,72,40] strides: [2880, 1, 72]"},
      {"top_k {x: 1 values: 50 indices: 51 k: 2} | grouped_matmul {a: 2 b: 3 groups: 51 c: 90}",
       "[n,4]; [n,1,64]; fp8_e5m2[4,64,24] strides: [1536, 1, 64]"},
      {"rms_norm {x: 1 scale: 2 y: 50} | matmul {a: 50 b: 3 c: 90}",
       "[9*n,1032]; [1032]; [1032,24] strides: [1, 1032]"},
      {"top_k {x: 1 values: 90 indices: 91 k: 20}", "[b,8200]"},
      {"top_k {x: 1 values: 50 indices: 51 k: 2} | softmax {x: 50 y: 52} |"
       "grouped_matmul {a: 2 b: 3 groups: 51 c: 53} |"
       "slice {input: 53 output: 54 ranges {axis: 2 end: 24}} |"
       "slice {input: 53 output: 55 ranges {axis: 2 begin: 24}} |"
       "pointwise {mode: SWISH inputs: 54 output: 56} |"
       "pointwise {mode: MUL inputs: [56, 55] output: 57} |"
       "grouped_matmul {a: 57 b: 4 groups: 51 c: 58} |"
       "reshape {input: 52 output: 59 dims: [0, 0, 1]} |"
       "pointwise {mode: MUL inputs: [58, 59] output: 60} |"
       "reduce {mode: SUM x: 60 axes: 1 y: 61} | pointwise {mode: ADD inputs: [5, 61] output: 90}",
       "[9*n,4]; [9*n,1,72]; [4,72,48] strides: [3456, 1, 72]; [4,24,40] strides: [960, 1, 24]; "
       "[9*n,40]"},
      {"grouped_matmul {a: 1 b: 2 groups: 3 bias: 4 b_scale: 5 b_zero_point: 6 c: 90}",
       "[n,2,96]; int4[3,96,24] strides: [2304, 1, 96]; int32[n,2]; [3,24]; [3,3,24]; "
       "int4[3,3,24]"},
      {"grouped_matmul {a: 1 b: 2 groups: 3 c: 90}", "[n,1,7]; [3,7,5]; int64[n,2]"},
      {"top_k {x: 1 values: 90 indices: 91 k: 300}", "[2,300*n]"},
  };
}

Cases DecoderCases() {
  return {
      // A decode step as kernelwire.models builds it: two query heads and one KV head.
      {"gather {data: 1 indices: 2 output: 50} | rms_norm {x: 50 scale: 3 y: 51} |"
       "matmul {a: 51 b: 4 c: 52} | reshape {input: 52 output: 53 dims: [0, 4, 64]} |"
       "slice {input: 53 output: 54 ranges {axis: 1 end: 3}} |"
       "rope {x: 54 cos: 5 sin: 5 positions: 6 y: 55} |"
       "slice {input: 55 output: 56 ranges {axis: 1 end: 2}} |"
       "slice {input: 55 output: 57 ranges {axis: 1 begin: 2}} |"
       "slice {input: 53 output: 58 ranges {axis: 1 begin: 3}} |"
       "reshape {input: 56 output: 59 dims: [0, 1, 2, 64]} |"
       "reshape {input: 57 output: 60 dims: [0, 1, 1, 64]} |"
       "reshape {input: 58 output: 61 dims: [0, 1, 1, 64]} |"
       "cache_append {cache: 7 values: 60 positions: 6 page_table: 9 output: 62} |"
       "cache_append {cache: 8 values: 61 positions: 6 page_table: 9 output: 63} |"
       "attention {q: 59 k: 62 v: 63 o: 64 page_table: 9 kv_lens: 10 causal: true} |"
       "reshape {input: 64 output: 65 dims: [0, -1]} | matmul {a: 65 b: 11 c: 66} |"
       "pointwise {mode: ADD inputs: [50, 66] output: 67} | argmax {x: 67 indices: 90}",
       "[30,128]; int32[b]; [128]; [128,256] strides: [1, 128]; float32[40,32]; int32[b]; "
       "[20,16,1,64]; [20,16,1,64]; int32[b,3]; int32[b]; [128,128] strides: [1, 128]"},
      // Several new tokens, into a cache without pages.
      {"matmul {a: 1 b: 2 c: 50} | reshape {input: 50 output: 51 dims: [0, 0, 2, 64]} |"
       "rope {x: 51 cos: 3 sin: 3 positions: 4 y: 52 interleaved: true} |"
       "cache_append {cache: 5 values: 52 positions: 6 output: 53} |"
       "attention {q: 52 k: 53 v: 53 o: 90 kv_lens: 7}",
       "[3,4,64]; [64,128] strides: [1, 64]; [40,16]; int32[3,4]; [3,24,2,64]; int32[3]; int32[3]"},
      // What fuses without a matmul.
      {"rms_norm {x: 1 scale: 2 y: 50} | rope {x: 50 cos: 3 sin: 3 positions: 4 y: 90} |"
       "cache_append {cache: 5 values: 90 positions: 6 output: 51} |"
       "cache_append {cache: 7 values: 1 positions: 6 output: 52}",
       "[b,2,2,64]; [64]; float32[40,16]; int32[b,2]; [b,24,2,64]; int32[b]; fp8_e4m3[b,24,2,64]"},
      {"rms_norm {x: 1 scale: 2 y: 50} | pointwise {mode: ADD inputs: [50, 3] output: 90} |"
       "rms_norm {x: 90 scale: 2 y: 91}",
       "[b,512]; [512]; [b,512]"},
      {"cache_append {cache: 1 values: 2 positions: 3 lengths: 4 scale: 5 output: 50} |"
       "attention {q: 2 k: 50 v: 50 o: 90 kv_lens: 4 k_scale: 5 v_scale: 5}",
       "fp8_e4m3[b,24,2,64]; [b,3,2,64]; int64[b]; int32[b]; float32[2]"},
      {"sample {logits: 1 tokens: 50 temperature: 2 top_k: 3 top_p: 4 seed: 5 offset: 5} |"
       "gather {data: 6 indices: 50 output: 90}",
       "[b,1500]; float32[b]; int32[b]; float32[1] is_runtime_value: true; "
       "int64[1] is_runtime_value: true; [1500,2]"},
      {"sample {logits: 1 tokens: 90 temperature: 2 top_k: 3 top_p: 2 min_p: 2}",
       "[2,25000]; float32[2]; int32[2]"},
      {"sample {logits: 1 tokens: 90 temperature: 2 entry_offsets: 3 entry_tokens: 4 bias: 5 "
       "factor: 5 scores: 91 logprobs: 92 top_tokens: 93 top_logprobs: 94 top_count: 3}",
       "[2,300]; float32[2]; int32[3]; int32[n]; float32[n]"},
      // Indices that are computed, so that no check of the inputs could have seen them.
      {"pointwise {mode: MUL inputs: [2, 2] output: 90} |"
       "gather {data: 1 indices: 90 output: 50 axis: 1 wrap_negative: true} |"
       "transpose {input: 50 output: 51 permutation: [1, 0]} | softmax {x: 51 y: 52} |"
       "concatenate {inputs: [52, 51] output: 53 axis: 1} | reduce {mode: MAX x: 53 y: 91 axes: 0}",
       "[24,50]; int64[n]; = data_type: INT64"},
  };
}

}  // namespace

std::vector<v1::Graph> OpSeeds() {
  std::vector<v1::Graph> graphs;
  for (const OpCase& op : OpCases()) graphs.push_back(op.ToProto());
  return graphs;
}

std::vector<v1::Graph> LayerSeeds() {
  std::vector<v1::Graph> graphs;
  for (const Cases& cases : {AttentionCases(), LinearCases(), ExpertCases(), DecoderCases()}) {
    for (const OpCase& layer : cases) {
      v1::Graph& graph = graphs.emplace_back(layer.ToProto());
      graph.set_io_data_type(v1::DATA_TYPE_BFLOAT16);
      graph.set_intermediate_data_type(v1::DATA_TYPE_BFLOAT16);
    }
  }
  // Its scales need float32 as the default type.
  const OpCase dynamic_quantization = {
      "pointwise {mode: ABS inputs: 1 output: 50} |"
      "reduce {mode: MAX x: 50 y: 51 axes: 1 keep_dims: true} |"
      "pointwise {mode: DIV inputs: [51, 2] output: 52} |"
      "pointwise {mode: MAX inputs: [52, 3] output: 91} |"
      "quantize {x: 1 scale: 91 y: 90 block_size: 64}",
      "bfloat16[n,64]; float32[1] value {float32: 448}; float32[1] value {float32: 1e-9}; "
      "= data_type: FP8_E4M3"};
  graphs.push_back(dynamic_quantization.ToProto());
  return graphs;
}

}  // namespace kernelwire::fuzz
