// The number formats, bit by bit, for host and device.
#pragma once

#include <type_traits>

#include "common/base.h"

namespace moe {

// Orders magnitudes as integers, with NaN above infinity: a maximum over these keeps a NaN.
MOE_INLINE uint32_t magnitude_bits(float x) { return bit_cast<uint32_t>(x) & 0x7FFFFFFF; }

// A small unsigned float with subnormals and no special values.
template <int kMantissaBits, int kBias>
struct Minifloat {
  static constexpr int kShift = 23 - kMantissaBits;
  static constexpr uint32_t kRebias = (127 - kBias) << kMantissaBits;
  static constexpr uint32_t kFirstNormal = 1 << kMantissaBits;
  static constexpr float kSubnormalsPerUnit = 1u << (kBias - 1 + kMantissaBits);

  static MOE_INLINE float decode(uint32_t code) {
    if (code < kFirstNormal) return code * (1 / kSubnormalsPerUnit);
    return bit_cast<float>((code + kRebias) << kShift);
  }

  // To nearest, ties to the even code. The caller bounds the magnitude.
  static MOE_INLINE uint32_t encode(float magnitude) {
    if (magnitude < kFirstNormal / kSubnormalsPerUnit) return rintf(magnitude * kSubnormalsPerUnit);
    const uint32_t bits = bit_cast<uint32_t>(magnitude);
    return ((bits + (1 << (kShift - 1)) - 1 + (bits >> kShift & 1)) >> kShift) - kRebias;
  }

  // decode(encode(magnitude)) with no branch: adding a power of two whose last bit is worth one of
  // our steps makes the adder do the rounding.
  static MOE_INLINE float round(float magnitude) {
    const uint32_t binade = bit_cast<uint32_t>(magnitude) & 0x7F800000;
    const float big = bit_cast<float>(max<uint32_t>(binade, (128 - kBias) << 23) + (kShift << 23));
    return magnitude + big - big;
  }
};

// Elements: a sign over 0, 0.5, 1, 1.5, 2, 3, 4, 6.
namespace e2m1 {
constexpr float kMax = 6;

MOE_INLINE float decode(uint32_t code) {
  const float magnitude = Minifloat<1, 1>::decode(code & 7);
  return code & 8 ? -magnitude : magnitude;
}

// Saturates. Small negative values keep their sign; -0 and NaN give code 0.
MOE_INLINE uint32_t encode(float x) {
  if (x != x) return 0;
  return (x < 0 ? 8 : 0) | Minifloat<1, 1>::encode(min(fabsf(x), kMax));
}

MOE_INLINE float round(float x) {
  return copysignf(Minifloat<1, 1>::round(fminf(fabsf(x), kMax)), x);
}
}  // namespace e2m1

// Block scales: float8_e4m3fn.
namespace e4m3 {
constexpr float kMin = 0x1p-9f, kMax = 448;
constexpr uint8_t kNaN = 0x7F;

MOE_INLINE float decode(uint8_t code) {
  if ((code & 0x7F) == kNaN) return NAN;
  const float magnitude = Minifloat<3, 7>::decode(code & 0x7F);
  return code & 0x80 ? -magnitude : magnitude;
}

MOE_INLINE uint8_t encode(float magnitude) {
  return magnitude != magnitude ? kNaN : Minifloat<3, 7>::encode(min(magnitude, kMax));
}

MOE_INLINE float round(float magnitude) { return Minifloat<3, 7>::round(min(magnitude, kMax)); }
}  // namespace e4m3

// Activations. These are storage only: all arithmetic is float32.
struct bf16 {
  uint16_t bits;
};
struct f16 {
  uint16_t bits;
};
struct fp8 {  // E4M3, on its way to the tensor cores
  uint8_t bits;
};

MOE_INLINE float to_float(float x) { return x; }
MOE_INLINE float to_float(bf16 x) { return bit_cast<float>(uint32_t{x.bits} << 16); }
MOE_INLINE float to_float(f16 x) {
#ifdef __CUDA_ARCH__
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
#else
  const uint32_t code = x.bits & 0x7FFF;
  const float magnitude = code < 0x7C00    ? Minifloat<10, 15>::decode(code)
                          : code == 0x7C00 ? INFINITY
                                           : NAN;
  return x.bits & 0x8000 ? -magnitude : magnitude;
#endif
}

template <typename T>
MOE_INLINE T from_float(float x) {
  return x;
}

template <>
MOE_INLINE bf16 from_float(float x) {
  const uint32_t bits = bit_cast<uint32_t>(x);
  return {static_cast<uint16_t>(x != x ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)};
}

template <>
MOE_INLINE f16 from_float(float x) {
  if (x != x) return {0x7FFF};
  // 65536 encodes as infinity.
  const uint32_t code = Minifloat<10, 15>::encode(min(fabsf(x), 65536.f));
  return {static_cast<uint16_t>((bit_cast<uint32_t>(x) >> 16 & 0x8000) | code)};
}

enum class DType { kFloat32, kBFloat16, kFloat16 };

MOE_INLINE int size_of(DType dtype) { return dtype == DType::kFloat32 ? 4 : 2; }

// Calls `body` with a value of the C++ type that `dtype` names.
template <typename Body>
auto with_type(DType dtype, Body body) {
  if (dtype == DType::kFloat32) return body(float{});
  return dtype == DType::kBFloat16 ? body(bf16{}) : body(f16{});
}

MOE_INLINE float load_float(const void* values, DType dtype, int64_t index) {
  if (dtype == DType::kFloat32) return static_cast<const float*>(values)[index];
  return dtype == DType::kBFloat16 ? to_float(static_cast<const bf16*>(values)[index])
                                   : to_float(static_cast<const f16*>(values)[index]);
}

}  // namespace moe
