#pragma once

#include <cstdint>

namespace kernelwire {

enum class Activation : uint8_t { kNone, kRelu, kClamp, kGelu, kGeluTanh, kSwish };

// What a matmul does to each sum before it rounds and stores it: the bias, then the activation.
struct Epilogue {
  bool has_bias = false;
  Activation activation = Activation::kNone;
  double lower = 0;  // Of kClamp.
  double upper = 0;

  friend bool operator==(const Epilogue& a, const Epilogue& b) = default;
};

}  // namespace kernelwire
