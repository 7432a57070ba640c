#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/cuda/attention/hopper/decode/partial_row.cuh"

namespace kernelwire::cuda::hopper::few_rows {

// Carries a warp's 32 chunks of partial rows to a later thread block, through memory that is 0
// before and after. A flag would need a fence and a second trip to L2, together over a microsecond.
// So the data is its own flag: no 8 bytes of it begin with a word of zeros, and the receiver reads
// until it finds none.
struct alignas(32) Mailbox {
  // The mailboxes that are read at once. So many neighbouring lanes also share a row.
  static constexpr int kAtOnce = 16;

  CUTE_DEVICE void Send(const PartialChunk& chunk) {
    const auto [x, y, z, w] = chunk.output;
    Store(outputs[Lane()], {NonZero(x), y, NonZero(z), w});
    if (Lane() % kAtOnce == 0) Store(MyState(), {NonZero(chunk.state.x), chunk.state.y});
  }

  // Waits for `count` consecutive mailboxes, and empties them. Each lane gets its chunk
  // of all of them, and the state of one.
  CUTE_DEVICE static float2 Receive(Mailbox* first, int count, float4 (&outputs)[kAtOnce]) {
    const int mine = Lane() % kAtOnce;
    float2 state = {-INFINITY, 0};
    for (float4& output : outputs) output = {-0.0F, 0, -0.0F, 0};
    uint32_t lowest;
#pragma unroll 1
    do {
      if (mine < count) state = Load(first[mine].MyState());
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (i < count) outputs[i] = Load(first[i].outputs[Lane()]);
      }
      lowest = __float_as_uint(state.x);
#pragma unroll
      for (const float4& output : outputs) {
        lowest = __vimin3_u32(__float_as_uint(output.x), __float_as_uint(output.z), lowest);
      }
    } while (__any_sync(~0U, lowest == 0));
    if (mine < count) Store(first[mine].MyState(), float2{});
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (i < count) Store(first[i].outputs[Lane()], float4{});
    }
    return state;
  }

  float4 outputs[kWarpSize];
  float2 states[kWarpSize / kAtOnce];

 private:
  CUTE_DEVICE float2& MyState() { return states[Lane() / kAtOnce]; }

  CUTE_DEVICE static float NonZero(float value) {
    return __uint_as_float(__float_as_uint(value) == 0 ? 1U << 31 : __float_as_uint(value));
  }

  // Each 8 bytes are atomic.
  CUTE_DEVICE static float4 Load(const float4& from) {
    float4 value;
    asm volatile(
        "{ .reg .b64 a, b; ld.relaxed.gpu.global.v2.b64 {a, b}, [%4];"
        "  mov.b64 {%0, %1}, a; mov.b64 {%2, %3}, b; }"
        : "=f"(value.x), "=f"(value.y), "=f"(value.z), "=f"(value.w)
        : "l"(&from));
    return value;
  }

  CUTE_DEVICE static float2 Load(const float2& from) {
    float2 value;
    asm volatile("{ .reg .b64 a; ld.relaxed.gpu.global.b64 a, [%2]; mov.b64 {%0, %1}, a; }"
                 : "=f"(value.x), "=f"(value.y)
                 : "l"(&from));
    return value;
  }

  CUTE_DEVICE static void Store(float4& to, float4 value) {
    asm volatile(
        "{ .reg .b64 a, b; mov.b64 a, {%1, %2}; mov.b64 b, {%3, %4};"
        "  st.relaxed.gpu.global.v2.b64 [%0], {a, b}; }"
        :
        : "l"(&to), "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w)
        : "memory");
  }

  CUTE_DEVICE static void Store(float2& to, float2 value) {
    asm volatile("{ .reg .b64 a; mov.b64 a, {%1, %2}; st.relaxed.gpu.global.b64 [%0], a; }"
                 :
                 : "l"(&to), "f"(value.x), "f"(value.y)
                 : "memory");
  }
};

}  // namespace kernelwire::cuda::hopper::few_rows
