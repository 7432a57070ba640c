#include "tests/graph/ops/op_cases.h"

namespace kernelwire {
namespace {

using Cases = std::vector<OpCase>;

Cases MatmulCases() {
  const std::string_view plain = "matmul {a: 1 b: 2 c: 90}";
  const std::string_view scaled = "matmul {a: 1 b: 2 c: 90 a_scale: 3 b_scale: 4}";
  const std::string_view exact = "matmul {a: 1 b: 2 c: 90} compute_data_type: INT32";
  const std::string_view grouped = "grouped_matmul {a: 1 b: 2 groups: 3 c: 90}";
  const std::string_view experts =
      "grouped_matmul {a: 1 b: 2 groups: 3 bias: 4 b_scale: 5 b_zero_point: 6 c: 90}";
  return {
      {plain, "[n,8]; [8,3]", "float32 [n, 3]", "compute_data_type: FLOAT32"},
      {plain, "[5,1,4,8]; [n,8,3]", "float32 [5, n, 4, 3]"},
      {plain, "[2,6,4,8]; [4,3,8,3]", "float32 [4, 6, 4, 3]"},
      {plain, "[4*n,4,8]; [n,8,3]", "float32 [4*n, 4, 3]"},
      {plain, "float16[4,8]; bfloat16[8,3] strides: [1, 8]", "float32 [4, 3]"},
      {plain, "float64[4,8]; [8,3]", "float32 [4, 3]", "compute_data_type: FLOAT64"},
      {"matmul {a: 1 b: 2 c: 90} compute_data_type: FLOAT32", "float64[4,8]; [8,3]",
       "float32 [4, 3]", "compute_data_type: FLOAT32"},
      {plain, "[4,8]; [7,3]", "SHAPE_MISMATCH b"},
      {plain, "[4,n]; [16,3]", "SHAPE_MISMATCH b"},
      {plain, "[4,4,8]; [6,8,3]", "SHAPE_MISMATCH b"},
      {plain, "[8]; [8,3]", "SHAPE_MISMATCH a"},
      {plain, "[4,8]; [8,3] ragged_offset_uid: 3; int32[3]", "INVALID_VALUE b"},
      {exact, "int8[4,8]; int8[8,3]; = data_type: INT32", "int32 [4, 3]"},
      {exact, "int8[4,8]; [8,3]", "TYPE_MISMATCH b"},
      {"matmul {a: 1 b: 2 c: 90} compute_data_type: FP8_E4M3", "[4,8]; [8,3]",
       "TYPE_MISMATCH compute_data_type"},
      {scaled, "[n,64]; int4[64,3]; [n,1]; fp8_e8m0[2,3]", "float32 [n, 3]"},
      {scaled, "[n,64]; [64,3]; [2,1]; [3,3]", "SHAPE_MISMATCH a_scale; SHAPE_MISMATCH b_scale"},
      {scaled, "[4,8]; [8,3]; int32[1]; [1,1,1]", "TYPE_MISMATCH a_scale; SHAPE_MISMATCH b_scale"},
      {"matmul {a: 1 b: 2 c: 90 b_zero_point: 3 c_scale: 3}", "[4,8]; [8,3]; [2]",
       "SHAPE_MISMATCH b_zero_point; SHAPE_MISMATCH c_scale"},

      {grouped, "[n,1,8]; [5,8,3]; int32[n,2]", "float32 [n, 2, 3]", "compute_data_type: FLOAT32"},
      {grouped, "[n,2,8]; float64[5,8,3]; int64[n,2]", "float32 [n, 2, 3]",
       "compute_data_type: FLOAT64"},
      {grouped, "[n,8]; [8,3]; int32[n,2]", "SHAPE_MISMATCH a; SHAPE_MISMATCH b"},
      {grouped, "[n,3,8]; [5,7,3]; int32[n,2]", "SHAPE_MISMATCH b; SHAPE_MISMATCH groups"},
      {grouped, "[4,1,8]; [5,8,3]; int32[3,2]", "SHAPE_MISMATCH groups"},
      {grouped, "[4,1,8]; [5,8,3]; [4,2]", "TYPE_MISMATCH groups"},
      {experts, "[n,1,64]; int4[5,64,3]; int32[n,2]; [5,3]; [5,2,3]; int4[3]", "float32 [n, 2, 3]"},
      {experts, "[n,1,64]; int4[5,64,3]; int32[n,2]; [3]; [5,3,3]; int4[2]",
       "SHAPE_MISMATCH bias; SHAPE_MISMATCH b_scale; SHAPE_MISMATCH b_zero_point"},
  };
}

Cases AttentionCases() {
  const std::string_view plain = "attention {q: 1 k: 2 v: 3 o: 90}";
  const std::string_view masked = "attention {q: 1 k: 2 v: 2 o: 90 mask: 3}";
  const std::string_view paged = "attention {q: 1 k: 2 v: 2 o: 90 page_table: 3 kv_lens: 4}";
  const std::string_view dense = "[2,5,4,16]; [2,7,2,16]; [2,7,2,8]";
  return {
      {plain, dense, "float32 [2, 5, 4, 8]",
       "attention {scale: 0.25 window_left: -1 window_right: -1 "
       "alignment: QUERY_ALIGNMENT_BOTTOM_RIGHT}"},
      {"attention {q: 1 k: 2 v: 3 o: 90 lse: 91 softmax: 92 scale: 0 backends: [3, 1, 3]}", dense,
       "float32 [2, 5, 4, 8], float32 [2, 4, 5], float32 [2, 4, 5, 7]",
       "attention {scale: 0 backends: [1, 3]}"},
      {"attention {q: 1 k: 2 v: 3 o: 90 scale: nan softcap: 0 dropout: 1 window_left: -2 "
       "window_right: -2 backends: 0}",
       dense,
       "INVALID_VALUE scale; INVALID_VALUE softcap; INVALID_VALUE dropout; "
       "INVALID_VALUE window_left; INVALID_VALUE window_right; INVALID_VALUE backends"},
      {"attention {q: 1 k: 2 v: 3 o: 90} compute_data_type: INT32", dense,
       "TYPE_MISMATCH compute_data_type"},
      {"attention {q: 1 k: 1 v: 1 o: 91 lse: 90}", "[2,5,4,8]; = data_type: FLOAT16",
       "TYPE_MISMATCH lse"},
      {plain, "[5,4,16]; [2,7,2,16]; [2,7,2,8]", "SHAPE_MISMATCH q"},
      {plain, "[2,5,3,16]; [2,7,2,16]; [2,7,2,8]", "SHAPE_MISMATCH q"},
      {plain, "[2,5,4,n]; [2,7,2,n]; [2,7,2,8]", "SHAPE_MISMATCH q"},
      {plain, "[2,5,4,16]; [3,7,2,16]; [3,7,2,8]", "SHAPE_MISMATCH k"},
      {plain, "[2,5,4,16]; [2,7,2,8]; [2,7,2,8]", "SHAPE_MISMATCH k"},
      {plain, "[2,5,4,16]; [2,7,2,16]; [2,6,2,8]", "SHAPE_MISMATCH v"},
      {plain, "[2,5,4,16]; int8[2,7,2,16]; [2,7,2,8]", "TYPE_MISMATCH k"},
      {plain, "[1,1,1,8]; [1,536870912,1,8]; [1,536870912,1,8]", "INVALID_VALUE k"},
      {masked, "[2,5,4,8]; [2,7,2,8]; bool[2,1,1,7]", "float32 [2, 5, 4, 8]"},
      {masked, "[2,5,4,8]; [2,7,2,8]; int32[7,5]", "TYPE_MISMATCH mask; SHAPE_MISMATCH mask"},
      {masked, "[n,4,8] ragged_offset_uid: 4; [m,2,8] ragged_offset_uid: 4; [9,9]; int32[3]",
       "float32 [n, 4, 8] ragged by 4 times 1"},
      {"attention {q: 1 k: 1 v: 1 o: 90 q_lens: 2 kv_lens: 3 q_offset: 2 alibi_slopes: 4 sinks: 5 "
       "k_scale: 5 dropout_seed: 3}",
       "[2,5,4,8]; int32[2]; int64[1]; [2,4]; [4]", "float32 [2, 5, 4, 8]"},
      {"attention {q: 1 k: 1 v: 1 o: 90 q_lens: 2 kv_lens: 3 alibi_slopes: 3 sinks: 4 v_scale: 3 "
       "dropout_seed: 5}",
       "[2,5,4,8]; int32[3]; [2]; float16[4]; int32[1]",
       "SHAPE_MISMATCH q_lens; TYPE_MISMATCH kv_lens; TYPE_MISMATCH sinks; "
       "SHAPE_MISMATCH alibi_slopes; SHAPE_MISMATCH v_scale; TYPE_MISMATCH dropout_seed"},
      {"attention {q: 1 k: 2 v: 3 o: 90 lse: 91}",
       "[n,4,16] ragged_offset_uid: 4 ragged_offset_multiplier: 64; [b,7,2,16]; [b,7,2,8]; "
       "int64[b+1]",
       "float32 [n, 4, 8] ragged by 4 times 32, float32 [4, n]"},
      {plain, "[2,5,4,8] ragged_offset_uid: 4; [2,7,2,8]; [2,7,2,8]; int32[3]", "SHAPE_MISMATCH q"},
      {plain, "[n,4,8] ragged_offset_uid: 4; [2,7,2,8]; [2,7,2,8]; int32[4]", "SHAPE_MISMATCH k"},
      {plain, "[2,5,4,8]; [n,2,8] ragged_offset_uid: 4; [n,2,8]; int32[3]", "INVALID_VALUE v"},
      {plain,
       "[2,5,4,8]; [n,2,8] ragged_offset_uid: 4; [n,2,8] ragged_offset_uid: 5; int32[3]; "
       "int32[4]",
       "SHAPE_MISMATCH v"},
      {plain, "[2,5,4,8]; [2,7,2,8]; [2,7,2,8]; int32[3]; = ragged_offset_uid: 4",
       "INVALID_VALUE o"},
      {paged, "[b,1,4,8]; fp8_e4m3[9,3,2,8]; int32[b,5]; int32[b]", "float32 [b, 1, 4, 8]"},
      {paged, "[2,1,4,8]; [9,3,2,8]; int64[3,5]; int32[2]",
       "TYPE_MISMATCH page_table; SHAPE_MISMATCH page_table"},
      {"attention {q: 1 k: 2 v: 2 o: 90 page_table: 3}", "[2,1,4,8]; [9,3,2,8]; int32[2,5]",
       "ATTRIBUTE_NOT_SET kv_lens"},

      {"merge_attention {partial_o: [1, 1] partial_lse: [2, 2] o: 90 lse: 91}",
       "[2,5,4,8]; [2,4,5]", "float32 [2, 5, 4, 8], float32 [2, 4, 5]"},
      {"merge_attention {partial_o: 1 partial_lse: 2 o: 90}", "[n,4,8]; [4,n]",
       "float32 [n, 4, 8]"},
      {"merge_attention {partial_o: [1, 2] partial_lse: 3 o: 90}", "[5,4,8]; [5,4,9]; [5,4]",
       "INVALID_VALUE partial_lse; SHAPE_MISMATCH partial_o[1]; SHAPE_MISMATCH partial_lse[0]"},
      {"merge_attention {partial_o: 1 partial_lse: 1 o: 90}", "[5,4]",
       "SHAPE_MISMATCH partial_o[0]"},
  };
}

Cases PointwiseCases() {
  const std::string_view add = "pointwise {mode: ADD inputs: [1, 2] output: 90}";
  return {
      {add, "[n,1,8]; [3,1]", "float32 [n, 3, 8]", "compute_data_type: FLOAT32"},
      {add, "int32[4]; bool[4]; = data_type: INT32", "int32 [4]", "compute_data_type: INT64"},
      {add, "int32[4]; float64[4]", "float32 [4]", "compute_data_type: FLOAT64"},
      {add, "[n]; [16]", "SHAPE_MISMATCH inputs[1]"},
      {add, "[n]; [m]", "SHAPE_MISMATCH inputs[1]"},
      {"pointwise {mode: ADD inputs: 1 output: 90}", "[4]", "INVALID_VALUE inputs"},
      {"pointwise {inputs: 1 output: 90}", "[4]", "ATTRIBUTE_NOT_SET mode"},
      {"pointwise {mode: LT inputs: [1, 1] output: 90}", "[4]", "bool [4]"},
      {"pointwise {mode: NOT inputs: 1 output: 90}", "bool[4]", "bool [4]"},
      {"pointwise {mode: SELECT inputs: [1, 2, 2] output: 90}", "bool[4,1]; [3]", "float32 [4, 3]"},
      {"pointwise {mode: SQRT inputs: 1 output: 90}", "int32[4]", "float32 [4]",
       "compute_data_type: FLOAT32"},
      {"pointwise {mode: CAST inputs: 1 output: 90} compute_data_type: FLOAT16", "[4]",
       "float32 [4]", "compute_data_type: FLOAT32"},
      {"pointwise {mode: NEG inputs: 1 output: 90} compute_data_type: INT32", "[4]",
       "TYPE_MISMATCH compute_data_type"},
      {"pointwise {mode: RELU inputs: 1 output: 90}", "int8[4]", "float32 [4]",
       "compute_data_type: INT64 pointwise {relu_lower_clip: 0 relu_slope: 0}"},
      {"pointwise {mode: RELU inputs: 1 output: 90 relu_slope: 0.5}", "int8[4]", "float32 [4]",
       "compute_data_type: FLOAT32"},
      {"pointwise {mode: RELU inputs: 1 output: 90 relu_upper_clip: -1 relu_slope: inf}", "[4]",
       "INVALID_VALUE relu_slope; INVALID_VALUE relu_upper_clip"},
      {"pointwise {mode: RELU inputs: 1 output: 90 relu_lower_clip: nan}", "[4]",
       "INVALID_VALUE relu_lower_clip"},
      {"pointwise {mode: SWISH inputs: 1 output: 90}", "[4]", "float32 [4]",
       "pointwise {swish_beta: 1}"},
      {"pointwise {mode: ELU inputs: 1 output: 90}", "[4]", "float32 [4]",
       "pointwise {elu_alpha: 1}"},
      {"pointwise {mode: SOFTPLUS inputs: 1 output: 90}", "[4]", "float32 [4]",
       "pointwise {softplus_beta: 1}"},
      {"pointwise {mode: SOFTPLUS inputs: 1 output: 90 softplus_beta: 0 elu_alpha: 1}", "[4]",
       "INVALID_VALUE elu_alpha; INVALID_VALUE softplus_beta"},

      {"quantize {x: 1 scale: 2 zero_point: 3 y: 90}", "[n,8]; [8]; int8[8]; = data_type: INT8",
       "int8 [n, 8]", "quantize {axis: 1}"},
      {"quantize {x: 1 scale: 2 y: 90 block_size: 32}", "[n,70]; [n,3]", "float32 [n, 70]"},
      {"quantize {x: 1 scale: 2 y: 90 block_size: 32}", "[n,70]; [n,2]", "SHAPE_MISMATCH scale"},
      {"quantize {x: 1 scale: 2 y: 90 block_size: 2}", "[n]; [8]", "INVALID_VALUE block_size"},
      {"quantize {x: 1 scale: 2 y: 90 block_size: -1}", "[4]; [1]", "INVALID_VALUE block_size"},
      {"dequantize {x: 1 scale: 2 y: 90 axis: 0}", "int4[4,8]; [4]", "float32 [4, 8]"},
      {"dequantize {x: 1 scale: 2 zero_point: 3 y: 90}", "int4[4,8]; [4]; int4[1]",
       "SHAPE_MISMATCH zero_point; SHAPE_MISMATCH scale"},
      {"dequantize {x: 1 scale: 2 y: 90}", "int4[4]; int8[1]; = data_type: INT8",
       "TYPE_MISMATCH scale; TYPE_MISMATCH y"},
  };
}

Cases RowCases() {
  const std::string_view ragged = "[n,8] ragged_offset_uid: 2; int32[3]";
  return {
      {"layer_norm {x: 1 scale: 2 bias: 2 y: 90}", "[n,8]; [8]", "float32 [n, 8]",
       "layer_norm {epsilon: 1e-5 axis: 1}"},
      {"layer_norm {x: 1 y: 90 mean: 91 inv_std: 92 axis: -2}", "float64[n,4,8]",
       "float32 [n, 4, 8], float64 [n, 1, 1], float64 [n, 1, 1]"},
      {"layer_norm {x: 1 scale: 2 y: 90 epsilon: -1 axis: 2}", "int32[4,8]; [4]",
       "INVALID_VALUE epsilon; TYPE_MISMATCH x; SHAPE_MISMATCH scale; INVALID_VALUE axis"},
      {"rms_norm {x: 1 y: 90 epsilon: 0}", ragged, "float32 [n, 8]",
       "rms_norm {epsilon: 0 axis: 1}"},
      {"rms_norm {x: 1 y: 90 epsilon: nan axis: 0}", ragged,
       "INVALID_VALUE epsilon; INVALID_VALUE x"},

      {"softmax {x: 1 y: 90}", "[4,n]", "float32 [4, n]", "softmax {axis: 1}"},
      {"softmax {x: 1 y: 90 axis: -3}", "int8[4,8]", "TYPE_MISMATCH x; INVALID_VALUE axis"},
      {"softmax {x: 1 y: 90 axis: 0}", ragged, "INVALID_VALUE x"},

      {"reduce {mode: SUM x: 1 y: 90}", "[n,8]", "float32 [1]", "reduce {axes: [0, 1]}"},
      {"reduce {mode: MAX x: 1 y: 90 axes: [-1, 0] keep_dims: true}", "int32[2,n,8]",
       "float32 [1, n, 1]", "compute_data_type: INT64 reduce {axes: [0, 2]}"},
      {"reduce {mode: MEAN x: 1 y: 90 axes: 0}", "bool[4,n]", "float32 [n]",
       "compute_data_type: FLOAT32"},
      {"reduce {x: 1 y: 90 axes: [1, -1]}", "[4,8]",
       "ATTRIBUTE_NOT_SET mode; INVALID_VALUE axes[1]"},
      {"reduce {mode: SUM x: 1 y: 90}", ragged, "INVALID_VALUE x"},

      {"argmax {x: 1 indices: 90}", "[n,8]", "int64 [n]", "argmax {axis: 1}"},
      {"argmax {x: 1 indices: 90}", "[8]", "int64 [1]"},
      {"argmax {x: 1 indices: 90 axis: 0 keep_dims: true}", "[4,8]; = data_type: INT32",
       "int32 [1, 8]"},
      {"argmax {x: 1 indices: 90}", "[8]; = data_type: FLOAT32", "TYPE_MISMATCH indices"},
      {"argmax {x: 1 indices: 90}", "[4294967296]; = data_type: INT32", "INVALID_VALUE indices"},

      {"top_k {x: 1 values: 90 indices: 91 k: 3}", "[n,8]", "float32 [n, 3], int64 [n, 3]",
       "top_k {axis: 1}"},
      {"top_k {x: 1 values: 90 indices: 91 k: 2 axis: 0 smallest: true}", "int8[n,8]",
       "int8 [2, 8], int64 [2, 8]"},
      {"top_k {x: 1 values: 90 indices: 91}", "[8]", "INVALID_VALUE k"},
      {"top_k {x: 1 values: 90 indices: 91 k: 9}", "[8]", "INVALID_VALUE k"},
      {"top_k {x: 1 values: 91 indices: 90 k: 1}", "[8]; = data_type: FLOAT32",
       "TYPE_MISMATCH indices"},
      {"top_k {x: 1 values: 91 indices: 90 k: 1}", "[4294967296]; = data_type: INT32",
       "INVALID_VALUE indices"},

      {"cumsum {x: 1 y: 90}", "float32[n,8]; = data_type: FLOAT32", "float32 [n, 8]",
       "cumsum {axis: 1}"},
      {"cumsum {x: 1 y: 90 axis: 0 exclusive: true reverse: true}",
       "int32[4,8]; = data_type: INT64", "int64 [4, 8]"},
      {"cumsum {x: 1 y: 90 axis: 2}", "[4,8]", "INVALID_VALUE axis"},

      {"sample {logits: 1 tokens: 90 temperature: 2 top_k: 3 seed: 3}", "[n,50]; [n]; int64[1]",
       "int64 [n]"},
      {"sample {logits: 1 tokens: 90}", "[50]", "int64 [1]"},
      {"sample {logits: 1 tokens: 90 min_p: 2}", "[4,50]; int32[4]", "TYPE_MISMATCH min_p"},
      {"sample {logits: 1 tokens: 90 top_p: 2 top_k: 3}", "[4,50]; [3]; [1]",
       "SHAPE_MISMATCH top_p; TYPE_MISMATCH top_k"},
      {"sample {logits: 1 tokens: 90 entry_offsets: 2 entry_tokens: 3 bias: 4}",
       "[4,50]; int32[5]; int32[n]; [n]", "int64 [4]"},
      {"sample {logits: 1 tokens: 90 entry_offsets: 2 entry_tokens: 3 bias: 4}",
       "[4,50]; int32[4]; int32[7]; [6]", "SHAPE_MISMATCH entry_offsets; SHAPE_MISMATCH bias"},
      {"sample {logits: 1 tokens: 90 penalty: 2}", "[4,50]; [1]", "INVALID_VALUE penalty"},
      {"sample {logits: 1 tokens: 90 top_count: 3}", "[4,50]", "INVALID_VALUE top_count"},
  };
}

Cases ViewCases() {
  return {
      {"reshape {input: 1 output: 90 dims: [0, -1, 4]}", "[n,m,8]", "float32 [n, 2*m, 4]"},
      {"reshape {input: 1 output: 90 dims: [7, 8] dim_names: ['m*n', '']}", "int32[n,m,8]",
       "int32 [n*m, 8]", "compute_data_type: INT64"},
      {"reshape {input: 1 output: 90 dims: -1}", "float16[4,8]", "float32 [32]"},
      {"reshape {input: 1 output: 90 dims: [16, 8]}", "[n,8]", "SHAPE_MISMATCH dims"},
      {"reshape {input: 1 output: 90 dims: [-1, 3]}", "[4,8]", "SHAPE_MISMATCH dims"},
      {"reshape {input: 1 output: 90 dims: [4294967296, 4294967296]}", "[4]",
       "SHAPE_MISMATCH dims"},
      {"reshape {input: 1 output: 90 dims: [-1, -1]}", "[4,8]", "INVALID_VALUE dims"},
      {"reshape {input: 1 output: 90 dims: [4, 0]}", "[4]", "INVALID_VALUE dims"},
      {"reshape {input: 1 output: 90 dims: 4 dim_names: 'k'}", "[4]", "INVALID_VALUE dim_names[0]"},
      {"reshape {input: 1 output: 90 dims: 4 dim_names: ['', '']}", "[4]",
       "INVALID_VALUE dim_names"},
      {"reshape {input: 1 output: 90}", "[1]", "ATTRIBUTE_NOT_SET dims"},

      {"transpose {input: 1 output: 90 permutation: [-1, 0, 1]}", "[n,4,8]", "float32 [8, n, 4]",
       "transpose {permutation: [2, 0, 1]}"},
      {"transpose {input: 1 output: 90 permutation: [1, 1]}", "[4,8]",
       "INVALID_VALUE permutation[1]"},
      {"transpose {input: 1 output: 90 permutation: [0, 2]}", "[4,8]",
       "INVALID_VALUE permutation[1]"},
      {"transpose {input: 1 output: 90 permutation: 0}", "[4,8]", "INVALID_VALUE permutation"},

      {"slice {input: 1 output: 90 ranges {axis: -1 begin: 1 step: 3} ranges {end: -1}}", "[n,8]",
       "float32 [n-1, 3]", "slice {ranges {step: 1} ranges {axis: 1 step: 3}}"},
      {"slice {input: 1 output: 90 ranges {begin: -1}}", "[n,8]", "float32 [1, 8]"},
      {"slice {input: 1 output: 90 ranges {end_name: 'n'}}", "[9]; [n]", "float32 [n]"},
      {"slice {input: 1 output: 90 ranges {begin: 1 step: 2}}", "[2*n]", "float32 [n]"},
      {"slice {input: 1 output: 90 ranges {step: 2}}", "[n]", "INVALID_VALUE ranges[0].step"},
      {"slice {input: 1 output: 90 ranges {step: 0}}", "[8]", "INVALID_VALUE ranges[0].step"},
      {"slice {input: 1 output: 90 ranges {end: 9}}", "[8]", "INVALID_VALUE ranges[0].end"},
      {"slice {input: 1 output: 90 ranges {end: 17}}", "[n]", "INVALID_VALUE ranges[0].end"},
      {"slice {input: 1 output: 90 ranges {begin: -9}}", "[8]", "INVALID_VALUE ranges[0].begin"},
      {"slice {input: 1 output: 90 ranges {begin: 3 end: 3}}", "[8]",
       "INVALID_VALUE ranges[0].begin"},
      {"slice {input: 1 output: 90 ranges {end: 1 end_name: 'n'}}", "[n]",
       "INVALID_VALUE ranges[0].end"},
      {"slice {input: 1 output: 90 ranges {} ranges {}}", "[8]", "INVALID_VALUE ranges[1].axis"},

      {"broadcast {input: 1 output: 90 dims: [0, 3, 8] dim_names: ['n', '', '']}", "bool[1,8]; [n]",
       "bool [n, 3, 8]"},
      {"broadcast {input: 1 output: 90 dims: [3, 4]}", "[8]", "SHAPE_MISMATCH input"},
      {"broadcast {input: 1 output: 90 dims: [0, 8]}", "[8]", "INVALID_VALUE dims"},
  };
}

Cases IndexingCases() {
  const std::string_view gather = "gather {data: 1 indices: 2 output: 90 axis: -2}";
  const std::string_view rope = "rope {x: 1 cos: 2 sin: 2 y: 90}";
  const std::string_view rope_at = "rope {x: 1 cos: 2 sin: 2 positions: 3 y: 90}";
  const std::string_view append = "cache_append {cache: 1 values: 2 positions: 3 output: 90}";
  return {
      {"iota {output: 90 size: 5}", "= data_type: INT32", "int32 [5]"},
      {"iota {output: 90 size_name: 'n+1'}", "[n]", "float32 [n+1]"},
      {"iota {output: 90}", "", "INVALID_VALUE size"},

      {"concatenate {inputs: [1, 2, 1] output: 90 axis: -1}", "int8[4,n]; int8[4,3]",
       "int8 [4, 2*n+3]", "concatenate {axis: 1}"},
      {"concatenate {inputs: [1, 2, 3] output: 90}", "[4,8]; [4,9]; [4]",
       "SHAPE_MISMATCH inputs[1]; SHAPE_MISMATCH inputs[2]"},
      {"concatenate {output: 90}", "", "ATTRIBUTE_NOT_SET inputs"},

      {gather, "[2,50,8]; int32[n,3]", "float32 [2, n, 3, 8]", "gather {axis: 1}"},
      {gather, "int64[50,8]; int64[n]", "int64 [n, 8]"},
      {gather, "[50,8]; [n]", "TYPE_MISMATCH indices"},
      {gather, "[50,8]; int32[1,1,1,1,1,1,1,1,1]", "INVALID_VALUE tensors[2].dims"},

      {rope, "[2,n,4,16]; [n,4]", "float32 [2, n, 4, 16]"},
      {rope, "[2,n,4,16]; [n,9]", "INVALID_VALUE cos"},
      {rope, "[2,n,4,16]; [16,8]", "SHAPE_MISMATCH cos"},
      {rope, "[4,16]; [8]", "SHAPE_MISMATCH x"},
      {rope_at,
       "[n,4,16] ragged_offset_uid: 4 ragged_offset_multiplier: 64; [99,8]; int32[n]; "
       "int32[3]",
       "float32 [n, 4, 16] ragged by 4 times 64"},
      {rope_at, "[n,4,16]; [1,99,8]; [3]",
       "TYPE_MISMATCH positions; SHAPE_MISMATCH cos; SHAPE_MISMATCH positions"},

      {append, "float16[b,9,2,8]; [b,n,2,8]; int32[b]", "float16 [b, 9, 2, 8]"},
      {"cache_append {cache: 1 values: 2 positions: 3 page_table: 4 scale: 5 output: 90}",
       "fp8_e4m3[9,3,2,8]; [n,2,8] ragged_offset_uid: 6; int64[1]; int32[b,5]; [2]; int32[b+1]",
       "fp8_e4m3 [9, 3, 2, 8]"},
      {append, "[2,9,2,8]; [3,1,2,4]; int32[2]",
       "SHAPE_MISMATCH values; SHAPE_MISMATCH values; SHAPE_MISMATCH positions"},
      {append, "[2,9,2,8]; [2,1,2,8]; int32[2]; = data_type: FLOAT16", "TYPE_MISMATCH output"},
      {append, "[2,9,2,8]; [2,1,2,8]; int32[2]; = strides: [999, 16, 8, 1]",
       "INVALID_VALUE output"},
      {append, "[9,2,8] ragged_offset_uid: 4; [2,1,2,8]; int32[2]; int32[3]",
       "INVALID_VALUE cache"},
  };
}

}  // namespace

std::vector<OpCase> OpCases() {
  Cases all;
  for (const Cases& cases : {MatmulCases(), AttentionCases(), PointwiseCases(), RowCases(),
                             ViewCases(), IndexingCases()}) {
    all.insert(all.end(), cases.begin(), cases.end());
  }
  return all;
}

}  // namespace kernelwire
