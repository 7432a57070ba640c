#pragma once

#include <cstdint>

#include "base/data_type.h"
#include "kernelwire/v1/graph.pb.h"

namespace kernelwire {

// What the rows of a step need besides a draw. A step pays only for what one of its rows uses.
struct SamplerFeatures {
  friend auto operator<=>(const SamplerFeatures&, const SamplerFeatures&) = default;

  bool adjusts = false;
  bool logprobs = false;
  bool top_logprobs = false;  // Only with logprobs.
  bool shows_logits = false;
};

// The graph that turns a step's logits into tokens. Its tensors, by name and [rows] unless stated:
//
//   always        in   logits [rows, vocabulary], temperature, top_k, top_p, min_p, seed, position
//                 out  tokens, drawn (their copy), scores
//   adjusts       in   entry_offsets [rows + 1]; entry_tokens, bias, factor, penalty [entries]
//   logprobs      out  logprobs
//   top_logprobs  out  top_tokens, top_logprobs [rows, min(kMaxTopLogprobs, vocabulary)]
//   shows_logits  in   shown_rows [shown]
//                 out  shown [shown, vocabulary]
v1::Graph SamplerGraph(int64_t max_rows, int64_t vocabulary, DataType logits_type,
                       const SamplerFeatures& features);

}  // namespace kernelwire
