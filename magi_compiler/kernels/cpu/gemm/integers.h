// Products of bytes, for the schemes that round each row of x to integers as well.
#pragma once
#include "epilogue.h"

// The instructions are named only where the vectors are the CPU's own. GCC finds none of them by itself.
#if !defined(MAGI_LANES) && (defined(__AVX512BW__) || (defined(__AVX2__) && !defined(__AVX512F__)))
#define X86_BYTES
#if defined(__AVX512VNNI__)
#define DOT_OF_BYTES "vpdpbusd"
#elif defined(__AVXVNNI__) && !defined(__AVX512F__)
#define DOT_OF_BYTES "%{vex%} vpdpbusd"
#endif
#endif

namespace {

constexpr int32_t INFINITE = 0x7f800000;      // the bits of a float
constexpr float LEAST_STEP = 1.1920929e-07f;  // the epsilon of float32

INLINE Vector to_floats(Ints values) { return __builtin_convertvector(values, Vector); }

template <typename Byte> INLINE Ints widened(const Byte* from) {
  Ints wide;
#ifdef X86_BYTES
  const auto& bytes = *(const Byte(*)[LANES])from;
  if constexpr (Byte(-1) < 0) asm("vpmovsxbd %1, %0" : "=v"(wide) : "m"(bytes));
  else asm("vpmovzxbd %1, %0" : "=v"(wide) : "m"(bytes));
#else
  typedef Byte Bytes __attribute__((vector_size(LANES)));
  typedef int16_t Shorts __attribute__((vector_size(2 * LANES)));
  wide = __builtin_convertvector(__builtin_convertvector(load<Bytes>(from), Shorts), Ints);
#endif
  return wide;
}

// An arithmetic, whose first factor is the weight, and the reader of that weight. `Rounded` is an element of x.
#if defined(DOT_OF_BYTES) || defined(MAGI_LANES)
// VNNI multiplies unsigned bytes by signed ones. So 128 is added to each weight, and its share is taken off later.
struct Integers {
  using Element = int8_t;
  using Rounded = int8_t;
  static constexpr int TERMS = 4, WEIGHT_OFFSET = 128;
  INLINE Vector read(const int8_t* from) { return (Vector)(load<Bits>(from) ^ 0x80808080); }
  INLINE Vector added(Vector a, Vector b) { return (Vector)((Bits)a + (Bits)b); }
  INLINE void add_product(Vector& sum, Vector weights, Vector x) {
#ifdef DOT_OF_BYTES
    asm volatile(DOT_OF_BYTES " %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(x));
#else
    sum = emulated_product(sum, weights, x);
#endif
  }
  NOT_INLINE static Vector emulated_product(Vector sum, Vector weights, Vector x) {
    for (int shift = 0; shift < 32; shift += 8) {
      sum = (Vector)((Bits)sum + ((Bits)weights >> shift & 255) * (Bits)((Ints)((Bits)x << (24 - shift)) >> 24));
    }
    return sum;
  }
};
#else
// AVX2's product of bytes saturates at 16 bits, so bytes are widened, and pairs of products are summed in 32 bits.
struct Integers {
  using Element = int8_t;
  using Rounded = int16_t;
  static constexpr int TERMS = 2, WEIGHT_OFFSET = 0;
  INLINE Vector read(const int8_t* from) {
    Vector wide;
#ifdef X86_BYTES
    asm("vpmovsxbw %1, %0" : "=v"(wide) : "m"(*(const int8_t(*)[2 * LANES])from));
#else
    typedef int8_t Bytes __attribute__((vector_size(2 * LANES)));
    typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));
    wide = (Vector) __builtin_convertvector(load<Bytes>(from), Shorts);
#endif
    return wide;
  }
  INLINE Vector added(Vector a, Vector b) { return (Vector)((Bits)a + (Bits)b); }
  INLINE void add_product(Vector& sum, Vector weights, Vector x) {
#ifdef X86_BYTES
    Vector pairs;  // as one statement, or GCC would do all the products first and run out of registers
    asm volatile("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sum), "=&v"(pairs) : "v"(weights), "v"(x));
#else
    const Ints low = ((Ints)((Bits)weights << 16) >> 16) * ((Ints)((Bits)x << 16) >> 16);
    sum = (Vector)((Bits)sum + (Bits)low + (Bits)(((Ints)weights >> 16) * ((Ints)x >> 16)));
#endif
  }
};
#endif

// The bits of the largest magnitude among some floats. Those of NaN are the largest of all.
NOT_INLINE int32_t largest_magnitude(Floats values, int64_t count) {
  Ints most = {};
  for (int64_t at = 0; at < count; at += LANES) {
    const Ints magnitudes = (Ints)values.read(at, count - at) & 0x7fffffff;
    most = magnitudes > most ? magnitudes : most;
  }
  int32_t found = 0;
  for (int lane = 0; lane < LANES; lane++) found = larger(found, most[lane]);
  return found;
}

INLINE Vector rounded_to_bfloat16(Vector value) { return (Vector)(BFloat16::rounded(value) << 16); }

struct RoundedRow {
  float step;       // NaN if the row is not finite
  uint32_t excess;  // what each of its sums is too large by
};

// Rounds a row to integers up to `largest`, with each of torchao's own roundings. It writes whole vectors of them.
NOT_INLINE RoundedRow round_row(Floats row, int64_t count, int64_t largest, Integers::Rounded* to) {
  typedef Integers::Rounded Elements __attribute__((vector_size(LANES * sizeof(Integers::Rounded))));
  const int32_t magnitude = largest_magnitude(row, count);
  const Vector exact = (Vector)(Ints{} + magnitude) / (largest + 0.5f);
  const float step = __builtin_fmaxf(row.is_bfloat16 ? rounded_to_bfloat16(exact)[0] : exact[0], LEAST_STEP);
  const Vector inverse = splat(1 / step), high = splat(largest), low = -high - 1;
  Bits sums = {};
  for (int64_t at = 0; at < count; at += LANES) {
    Vector value = row.read(at, count - at) * inverse;
    value = value < high ? value : high;  // before the rounding, whose addition must not fuse with the product
    value = value > low ? value : low;
    const Bits whole = (Bits)(value + ROUNDER) - (Bits)splat(ROUNDER);
    store(to + at, __builtin_convertvector(__builtin_convertvector(whole, Halves), Elements));
    sums += whole;
  }
  uint32_t sum = 0;
  for (int lane = 0; lane < LANES; lane++) sum += sums[lane];
  return {magnitude < INFINITE ? step : __builtin_nanf(""), sum * Integers::WEIGHT_OFFSET};
}

// The epilogue of sums of integers, which are first scaled by row and by column.
NOT_INLINE void finish_integers(const Problem& p, const Product& product, const Sums& sums) {
  const Quantisation &x = p.x.quantisation, &weight = product.weight.quantisation;
  const bool is_bfloat16 = p.result_bytes == 2;
  Vector* first = sums.data;
  for (int64_t column = sums.columns.begin; column < sums.columns.end; column += LANES, first++) {
    const int64_t lanes = sums.columns.end - column;
    const Vector scales = weight.scale_step ? weight.scales.read(column, lanes) : splat(weight.scales[0]);
    Vector* sum = first;
    for (int64_t row = sums.rows.begin; row < sums.rows.end; row++, sum += sums.pitch) {
      const Vector value = to_floats((Ints)((Bits)*sum - x.excesses[row])) * ((const float*)x.scales.data)[row];
      *sum = (is_bfloat16 ? rounded_to_bfloat16(value) : value) * scales;
    }
  }
  (is_bfloat16 ? finish<BFloat16> : finish<Float32>)(p, product, sums);
}

}  // namespace
