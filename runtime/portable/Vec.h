// The arithmetic that generated kernels are written in, on scalars and on short vectors.
// GCC and Clang keep a vector in registers. Elsewhere, or with ONNXC_PLAIN_ARRAYS, it is an array.
#pragma once

#include "runtime/portable/Freestanding.h"

#ifdef __GNUC__
#pragma GCC diagnostic ignored "-Wpsabi"  // No vector leaves this file.
#define ONNXC_INLINE [[maybe_unused]] inline __attribute__((always_inline))
#define ONNXC_KERNEL __attribute__((noinline))  // One huge function would be slow to compile.
#else
#define ONNXC_INLINE [[maybe_unused]] inline
#define ONNXC_KERNEL
#endif

#if defined(__GNUC__) && !defined(ONNXC_PLAIN_ARRAYS)
#define ONNXC_VECTORS
#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif
#endif

#if defined(__FMA__) || defined(__ARM_FEATURE_FMA) || defined(__FP_FAST_FMAF)
#define ONNXC_HAS_FMA
#endif

namespace onnxc_source {
namespace {

template <typename T>
struct LaneTraits {
  using Type = T;
  ONNXC_INLINE static T toLane(T value) { return value; }
};
/// True is all ones, as comparisons of vectors give it.
template <>
struct LaneTraits<bool> {
  using Type = int32_t;
  ONNXC_INLINE static int32_t toLane(bool value) { return value ? -1 : 0; }
};

[[maybe_unused]] constexpr int roundUpToPowerOfTwo(int minimum) {
  return minimum <= 1 ? 1 : 2 * roundUpToPowerOfTwo((minimum + 1) / 2);
}

template <typename T, int N>
struct Vec {
  using Element = T;
  using Lane = typename LaneTraits<T>::Type;
#ifdef ONNXC_VECTORS
  // NOLINTNEXTLINE(modernize-use-using): GCC drops the attribute from an alias.
  typedef Lane Lanes __attribute__((vector_size(sizeof(Lane) * roundUpToPowerOfTwo(N))));
#else
  using Lanes = Lane[N];
#endif
  static constexpr int size = N;

  ONNXC_INLINE T operator[](int i) const { return static_cast<T>(lanes[i]); }

  Lanes lanes;
};

//===- Lanes ----------------------------------------------------------------------------------===//

/// Applies a scalar function to each lane.
template <typename Result, int N, typename Function, typename... T>
ONNXC_INLINE Vec<Result, N> mapLanes(Function function, const Vec<T, N>&... operands) {
  Vec<Result, N> result{};
  for (int i = 0; i < N; ++i)
    result.lanes[i] = LaneTraits<Result>::toLane(function(operands[i]...));
  return result;
}

template <typename V>
ONNXC_INLINE V splat(typename V::Element value) {
#ifdef ONNXC_VECTORS
  return {LaneTraits<typename V::Element>::toLane(value) - typename V::Lanes{}};
#else
  return mapLanes<typename V::Element, V::size>([=] { return value; });
#endif
}

template <int I, typename T, int N>
ONNXC_INLINE T extract(const Vec<T, N>& vector) {
  return vector[I];
}

template <int I, typename T, int N>
ONNXC_INLINE Vec<T, N> insert(typename Vec<T, N>::Element value, Vec<T, N> vector) {
  vector.lanes[I] = LaneTraits<T>::toLane(value);
  return vector;
}

/// The lanes I of the concatenation of `a` and `b`.
template <int... I, typename T, int N>
ONNXC_INLINE Vec<T, sizeof...(I)> shuffle(const Vec<T, N>& a, const Vec<T, N>& b) {
#if defined(ONNXC_VECTORS) && (defined(__clang__) || __GNUC__ >= 12)
  if constexpr (roundUpToPowerOfTwo(sizeof...(I)) == sizeof...(I))
    return {__builtin_shufflevector(a.lanes, b.lanes, I...)};
#endif
  Vec<T, sizeof...(I)> result{};
  int next = 0;
  ((result.lanes[next++] = (I < N ? a : b).lanes[I % N]), ...);
  return result;
}

//===- Memory ---------------------------------------------------------------------------------===//

using onnxc::runtime::load;

template <typename T>
T* at(unsigned char* arena, size_t offset) {
  return static_cast<T*>(static_cast<void*>(arena + offset));
}

template <typename T>
ONNXC_INLINE void store(void* address, T value) {
  ONNXC_C(memcpy)(address, &value, sizeof value);
}

#ifdef ONNXC_VECTORS
/// Compilers move a vector of this type in one instruction, but may split a `memcpy`.
template <typename V>
struct __attribute__((packed, may_alias)) Unaligned {
  typename V::Lanes lanes;
};
#endif

template <typename V>
ONNXC_INLINE V loadVector(const void* address) {
#ifdef ONNXC_VECTORS
  return {static_cast<const Unaligned<V>*>(address)->lanes};
#else
  return load<V>(address);
#endif
}

template <typename T, int N>
ONNXC_INLINE void store(void* address, Vec<T, N> vector) {
#ifdef ONNXC_VECTORS
  if constexpr (roundUpToPowerOfTwo(N) == N) {
    static_cast<Unaligned<Vec<T, N>>*>(address)->lanes = vector.lanes;
    return;
  }
#endif
  ONNXC_C(memcpy)(address, &vector, N * sizeof(T));
}

ONNXC_INLINE void prefetch([[maybe_unused]] const void* address) {
#ifdef __GNUC__
  __builtin_prefetch(address);
#endif
}

//===- Operators ------------------------------------------------------------------------------===//

#ifdef ONNXC_VECTORS
#define ONNXC_OPERATOR(op, Result)                                                        \
  template <typename T, int N>                                                            \
  ONNXC_INLINE Vec<Result, N> operator op(const Vec<T, N>& a, const Vec<T, N>& b) {       \
    return {__builtin_convertvector(a.lanes op b.lanes, typename Vec<Result, N>::Lanes)}; \
  }
#else
#define ONNXC_OPERATOR(op, Result)                                                          \
  template <typename T, int N>                                                              \
  ONNXC_INLINE Vec<Result, N> operator op(const Vec<T, N>& a, const Vec<T, N>& b) {         \
    return mapLanes<Result, N>([](T x, T y) { return static_cast<Result>(x op y); }, a, b); \
  }
#endif
// clang-format off
ONNXC_OPERATOR(+, T) ONNXC_OPERATOR(-, T) ONNXC_OPERATOR(*, T) ONNXC_OPERATOR(/, T)
ONNXC_OPERATOR(%, T) ONNXC_OPERATOR(&, T) ONNXC_OPERATOR(|, T) ONNXC_OPERATOR(^, T)
ONNXC_OPERATOR(<<, T) ONNXC_OPERATOR(>>, T)
ONNXC_OPERATOR(==, bool) ONNXC_OPERATOR(!=, bool) ONNXC_OPERATOR(<, bool) ONNXC_OPERATOR(<=, bool)
ONNXC_OPERATOR(>, bool) ONNXC_OPERATOR(>=, bool)
    // clang-format on

    ONNXC_INLINE bool logicalNot(bool a) {
  return !a;
}
template <int N>
ONNXC_INLINE Vec<bool, N> logicalNot(const Vec<bool, N>& a) {
  return a ^ splat<Vec<bool, N>>(true);
}

template <int N>
ONNXC_INLINE bool isAnyTrue(const Vec<bool, N>& mask) {
  int32_t combined = 0;
  for (int i = 0; i < N; ++i) combined |= mask.lanes[i];
  return combined != 0;
}

template <typename T>
ONNXC_INLINE T select(bool condition, T a, T b) {
  return condition ? a : b;
}

template <typename T, int N>
ONNXC_INLINE Vec<T, N> select(const Vec<bool, N>& condition, const Vec<T, N>& a,
                              const Vec<T, N>& b) {
#ifdef ONNXC_VECTORS
  return {__builtin_convertvector(condition.lanes, decltype(a.lanes < b.lanes)) ? a.lanes
                                                                                : b.lanes};
#else
  return mapLanes<T, N>([](bool c, T x, T y) { return c ? x : y; }, condition, a, b);
#endif
}

//===- Conversions ----------------------------------------------------------------------------===//

template <typename To, typename From>
ONNXC_INLINE To convert(From value) {
  return static_cast<To>(value);
}

template <typename To, typename From, int N>
ONNXC_INLINE Vec<To, N> convert(const Vec<From, N>& vector) {
#ifdef ONNXC_VECTORS
  return {__builtin_convertvector(vector.lanes, typename Vec<To, N>::Lanes)};
#else
  return mapLanes<To, N>([](From x) { return static_cast<To>(x); }, vector);
#endif
}

template <typename To, int N>
ONNXC_INLINE Vec<To, N> convert(const Vec<bool, N>& mask) {
  return select(mask, splat<Vec<To, N>>(1), splat<Vec<To, N>>(0));
}

template <typename To, typename From>
ONNXC_INLINE To bitcast(From value) {
  return load<To>(&value);
}

template <typename To, typename From, int N>
ONNXC_INLINE Vec<To, N> bitcast(const Vec<From, N>& vector) {
#ifdef ONNXC_VECTORS
  return {reinterpret_cast<typename Vec<To, N>::Lanes>(vector.lanes)};
#else
  return load<Vec<To, N>>(&vector);
#endif
}

//===- Wrapping integers ---------------------------------------------------------------------===//

ONNXC_INLINE uint32_t asUnsigned(int32_t x) { return static_cast<uint32_t>(x); }
ONNXC_INLINE uint64_t asUnsigned(int64_t x) { return static_cast<uint64_t>(x); }
ONNXC_INLINE int32_t asSigned(uint32_t x) { return static_cast<int32_t>(x); }
ONNXC_INLINE int64_t asSigned(uint64_t x) { return static_cast<int64_t>(x); }
template <typename T, int N>
ONNXC_INLINE auto asUnsigned(const Vec<T, N>& x) {
  return convert<decltype(asUnsigned(T{}))>(x);
}
template <typename T, int N>
ONNXC_INLINE auto asSigned(const Vec<T, N>& x) {
  return convert<decltype(asSigned(T{}))>(x);
}

/// A shift by the whole width or more is never used, but it must not be undefined.
template <typename T>
ONNXC_INLINE auto wrapShiftCount(T bits) {
  return asUnsigned(bits) % (8 * static_cast<unsigned>(sizeof bits));
}
template <typename T, int N>
ONNXC_INLINE auto wrapShiftCount(const Vec<T, N>& bits) {
  return asUnsigned(bits & splat<Vec<T, N>>(8 * sizeof(T) - 1));
}

#define ONNXC_FUNCTION(name, result) \
  template <typename T>              \
  ONNXC_INLINE auto name(T a, T b) { \
    return result;                   \
  }
ONNXC_FUNCTION(addWrapping, asSigned(asUnsigned(a) + asUnsigned(b)))
ONNXC_FUNCTION(subtractWrapping, asSigned(asUnsigned(a) - asUnsigned(b)))
ONNXC_FUNCTION(multiplyWrapping, asSigned(asUnsigned(a) * asUnsigned(b)))
ONNXC_FUNCTION(shiftLeft, asSigned(asUnsigned(a) << wrapShiftCount(b)))
ONNXC_FUNCTION(shiftRight, asSigned(asUnsigned(a) >> wrapShiftCount(b)))
ONNXC_FUNCTION(isUnsignedLess, asUnsigned(a) < asUnsigned(b))
ONNXC_FUNCTION(minimum, select(a < b, a, b))
ONNXC_FUNCTION(maximum, select(a > b, a, b))
ONNXC_FUNCTION(bitwiseAnd, static_cast<T>(a& b))
ONNXC_FUNCTION(bitwiseOr, static_cast<T>(a | b))
ONNXC_FUNCTION(bitwiseXor, static_cast<T>(a ^ b))

//===- Floats ---------------------------------------------------------------------------------===//

ONNXC_FUNCTION(isUnordered, bitwiseOr(a != a, b != b))
ONNXC_FUNCTION(isUnorderedOrEqual, bitwiseOr(a == b, isUnordered(a, b)))

ONNXC_INLINE float negate(float a) { return -a; }
template <typename T, int N>
ONNXC_INLINE Vec<T, N> negate(const Vec<T, N>& a) {
  return splat<Vec<T, N>>(-T{}) - a;
}

ONNXC_INLINE float abs(float x) { return ONNXC_C(fabsf)(x); }
ONNXC_INLINE double abs(double x) { return ONNXC_C(fabs)(x); }
ONNXC_INLINE float floor(float x) { return ONNXC_C(floorf)(x); }
ONNXC_INLINE float roundEven(float x) { return ONNXC_C(nearbyintf)(x); }
ONNXC_INLINE double roundEven(double x) { return ONNXC_C(nearbyint)(x); }
ONNXC_INLINE float remainder(float a, float b) { return ONNXC_C(fmodf)(a, b); }
ONNXC_INLINE float sqrt(float x) { return ONNXC_C(sqrtf)(x); }
ONNXC_INLINE double fma(double a, double b, double c) { return a * b + c; }
ONNXC_INLINE float fma(float a, float b, float c) {
#ifdef ONNXC_HAS_FMA
  return ONNXC_C(fmaf)(a, b, c);
#else
  return a * b + c;
#endif
}

#define ONNXC_LANEWISE(name)                                                       \
  template <typename T, int N, typename... More>                                   \
  ONNXC_INLINE Vec<T, N> name(const Vec<T, N>& x, const More&... more) {           \
    return mapLanes<T, N>([](auto... lane) { return name(lane...); }, x, more...); \
  }
ONNXC_LANEWISE(abs)
ONNXC_LANEWISE(floor)
ONNXC_LANEWISE(roundEven)
ONNXC_LANEWISE(remainder)
ONNXC_LANEWISE(sqrt)
#ifdef ONNXC_HAS_FMA
ONNXC_LANEWISE(fma)
#else
template <typename T, int N>
ONNXC_INLINE Vec<T, N> fma(const Vec<T, N>& a, const Vec<T, N>& b, const Vec<T, N>& c) {
  return a * b + c;
}
#endif

// Compilers do not reliably vectorize sqrt and FMA, which are the most frequent functions.
#define ONNXC_SQRT(N, instruction) \
  ONNXC_INLINE Vec<float, N> sqrt(const Vec<float, N>& x) { return {instruction}; }
#define ONNXC_FMA(N, instruction)                                                \
  ONNXC_INLINE Vec<float, N> fma(const Vec<float, N>& a, const Vec<float, N>& b, \
                                 const Vec<float, N>& c) {                       \
    return {instruction};                                                        \
  }
#ifdef ONNXC_VECTORS
#ifdef __AVX512F__
ONNXC_SQRT(16, _mm512_maskz_sqrt_ps(0xFFFF, x.lanes))
ONNXC_FMA(16, _mm512_fmadd_ps(a.lanes, b.lanes, c.lanes))
#endif
#ifdef __FMA__
ONNXC_FMA(8, _mm256_fmadd_ps(a.lanes, b.lanes, c.lanes))
ONNXC_FMA(4, _mm_fmadd_ps(a.lanes, b.lanes, c.lanes))
#endif
#ifdef __AVX__
ONNXC_SQRT(8, _mm256_sqrt_ps(x.lanes))
#endif
#if defined(__SSE2__)
ONNXC_SQRT(4, _mm_sqrt_ps(x.lanes))
#elif defined(__aarch64__)
ONNXC_SQRT(4, vsqrtq_f32(x.lanes))
ONNXC_FMA(4, vfmaq_f32(c.lanes, a.lanes, b.lanes))
#endif
#endif

}  // namespace
}  // namespace onnxc_source
