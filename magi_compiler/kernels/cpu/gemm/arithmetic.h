// The arithmetic of floating-point products, and how their factors are read.
//
// A term is one index along the summed dim. A word is 32 bits of consecutive terms: one float32, two bfloat16, or the
// integers of integers.h. An arithmetic multiplies two vectors of words lane by lane and adds each lane's products
// to a sum, so the same loops serve them all. A reader makes one vector of words from elements in memory.
#pragma once
#include <type_traits>

#include "../common/simd.h"

namespace {

typedef float Word __attribute__((may_alias, aligned(2)));

struct Singles {
  static constexpr int TERMS = 1;  // in a word
  INLINE void add_product(Vector& sum, Vector a, Vector b) { multiply_add(sum, a, b); }
  INLINE Vector added(Vector a, Vector b) { return a + b; }
};

// Pairs of bfloat16, summed in float32. The instruction takes subnormal numbers as zero, in eager's kernels too.
struct Pairs : Singles {
  static constexpr int TERMS = 2;
  INLINE void add_product(Vector& sum, Vector a, Vector b) {
#if defined(__AVX512BF16__) && !defined(MAGI_LANES)
    asm volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
    sum += (Vector)((Bits)a & 0xffff0000) * (Vector)((Bits)b & 0xffff0000);
    sum += (Vector)((Bits)a << 16) * (Vector)((Bits)b << 16);
#endif
  }
};

// Reads elements that are words as they lie.
template <typename Item> struct Verbatim {
  using Element = Item;
  static constexpr int TERMS = sizeof(Word) / sizeof(Item);
  static constexpr bool IS_VERBATIM = true;
  INLINE Vector read(const Element* from) { return load<Vector>(from); }
};

struct WidenedBFloat16 {
  using Element = uint16_t;
  static constexpr int TERMS = 1;
  static constexpr bool IS_VERBATIM = false;
  INLINE Vector read(const Element* from) { return BFloat16::read(from); }
};

#if defined(__AVX512BF16__) || defined(MAGI_LANES)
constexpr bool HAS_PAIRS = true;
#else
constexpr bool HAS_PAIRS = false;
#endif

// The best arithmetic for an element type on this CPU, and the reader that goes with it.
template <typename T>
using ArithmeticFor = std::conditional_t<std::is_same_v<T, BFloat16> && HAS_PAIRS, Pairs, Singles>;
template <typename T>
using ReaderFor = std::conditional_t<std::is_same_v<T, BFloat16> && !HAS_PAIRS, WidenedBFloat16,
                                     Verbatim<typename T::Element>>;

// Reads `count` elements, which are fewer than a vector's, and then zeros.
template <typename Reader> INLINE Vector read_part(const typename Reader::Element* from, int64_t count) {
  const Vector padded = load_part<Vector>(from, count * sizeof *from);
  return Reader::read((const typename Reader::Element*)&padded);
}

// Words whose first terms are `lanes` elements of one line, and whose second terms are those of another.
INLINE Vector paired(const uint16_t* first, const uint16_t* second, int64_t lanes = LANES) {
  return (Vector)(BFloat16::extended(first, lanes) | BFloat16::extended(second, lanes) << 16);
}

}  // namespace
