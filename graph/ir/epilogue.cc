#include "graph/ir/epilogue.h"

namespace kernelwire {

std::optional<Epilogue> EpilogueFor(const v1::Pointwise* pointwise, bool has_bias) {
  if (pointwise == nullptr) return Epilogue{has_bias};
  switch (pointwise->mode()) {
    case v1::POINTWISE_MODE_RELU:
      if (!pointwise->has_relu_lower_clip() || pointwise->relu_slope() != 0) return std::nullopt;
      if (pointwise->has_relu_upper_clip()) {
        return Epilogue{has_bias, Activation::kClamp, pointwise->relu_lower_clip(),
                        pointwise->relu_upper_clip()};
      }
      if (pointwise->relu_lower_clip() != 0) return std::nullopt;
      return Epilogue{has_bias, Activation::kRelu};
    case v1::POINTWISE_MODE_GELU_TANH:
      return Epilogue{has_bias, Activation::kGeluTanh};
    case v1::POINTWISE_MODE_SWISH:
      if (pointwise->has_swish_beta() && pointwise->swish_beta() != 1) return std::nullopt;
      return Epilogue{has_bias, Activation::kSwish};
    default:
      return std::nullopt;
  }
}

}  // namespace kernelwire
