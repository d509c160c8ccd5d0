// What the attention kernels share: their view of the operands, and the copies into and out of float32 buffers.
#pragma once
#include <initializer_list>

#include "../common/workers.h"
#include "../gemm/packing.h"

namespace {

constexpr float HIDDEN = -__builtin_inff();  // the bias of a key that a query may not see
constexpr float LOWEST = -__FLT_MAX__;

INLINE int64_t padded(int64_t count) { return (count + LANES - 1) & -LANES; }
INLINE Vector maximum(Vector a, Vector b) { return a > b ? a : b; }  // b, if either is NaN
INLINE Vector vector_at(const float* from) { return load<Vector>(from); }

// Rows that lie an odd number of cache lines apart spread over all the sets of a cache.
INLINE int64_t pitch_for(int64_t width) { return (divide_up(width, 16) | 1) * 16; }

// The query heads that share a head of keys are worked on together. Their queries are the rows of that key head, in
// the order of the tokens, so that neighbouring rows see the same keys under a causal mask.
struct Row {
  int64_t batch, head, token;
};

// An operand as (batch, head, token, column). Strides are in bytes, and are 0 along a dim that is broadcast.
struct Array {
  char* data;
  int64_t type, sizes[4] = {1, 1, 1, 1}, strides[4] = {};
  bool has_dense_rows;

  NOT_INLINE Array(const Operand& operand, int64_t type) : data(static_cast<char*>(operand.data)), type(type) {
    const int64_t bytes = type == FLOAT32 ? 4 : type == BFLOAT16 ? 2 : 1;
    for (int64_t from = operand.rank - 1, to = 3; from >= 0 && to >= 0; from--, to--) {
      sizes[to] = operand.sizes[from];
      strides[to] = sizes[to] == 1 ? 0 : operand.strides[from] * bytes;
    }
    has_dense_rows = strides[3] == bytes;
  }

  // Whether its rows can be read as words, each of which is two bfloat16.
  bool has_pairs() const { return type == BFLOAT16 && has_dense_rows && width() % 2 == 0; }

  Array as_pairs() const {
    Array words = *this;
    words.type = BFLOAT16_PAIRS, words.sizes[3] /= 2, words.strides[3] *= 2;
    return words;
  }

  int64_t width() const { return sizes[3]; }
  int64_t row_bytes() const { return has_dense_rows ? sizes[3] * strides[3] : 0; }

  char* at(const Row& row, int64_t column = 0) const {
    return data + row.batch * strides[0] + row.head * strides[1] + row.token * strides[2] + column * strides[3];
  }

  // For keys and values, whose heads are counted through the whole batch.
  char* at_key(int64_t key_head, int64_t key) const { return at({key_head / sizes[1], key_head % sizes[1], key}); }
};

// What backward needs of a row's softmax. These are (batch, head, token), so their dims come one later in an `Array`.
INLINE float* logsumexp_of(const Array& array, const Row& row) {
  return reinterpret_cast<float*>(array.at({0, row.batch, row.head}, row.token));
}

// The operands begin with q, k, v and the mask. The parameters are the element type of the first three, that of the
// mask, is_causal, whether a scale is given, and that scale.
struct Attention {
  Array q, k, v, mask;
  bool is_causal;
  float scale;
  int64_t group, rows, keys;  // query heads for each key head, rows for each key head, and keys for each row

  explicit Attention(const Call& call)
      : q(call.operands[0], call.parameters[0]),
        k(call.operands[1], call.parameters[0]),
        v(call.operands[2], call.parameters[0]),
        mask(call.operands[3], call.parameters[1]),
        is_causal(call.parameters[2]),
        scale(call.parameters[3] ? as_double(call.parameters[4]) : 1 / __builtin_sqrt(q.width())),
        group(q.sizes[1] / larger(k.sizes[1], 1)),
        rows(q.sizes[2] * group),
        keys(k.sizes[2]) {}

  // Whether the sizes agree with each other, none is 0, and the options are usual ones.
  bool is_regular() const {
    for (int dim = 0; dim < 4; dim++) {
      if (!q.sizes[dim] || !k.sizes[dim] || !v.sizes[dim]) return false;
      if (dim < 3 && k.sizes[dim] != v.sizes[dim]) return false;
      if (mask.sizes[dim] != 1 && mask.sizes[dim] != (dim < 3 ? q.sizes[dim] : keys)) return false;
    }
    const bool agree = q.sizes[0] == k.sizes[0] && q.sizes[1] == group * k.sizes[1] && q.width() == k.width();
    const bool is_odd_causal = is_causal && (mask.data || scale <= 0);  // ATen scales its -infinity, and gets NaN
    return agree && !is_odd_causal && __builtin_fabsf(scale) < 0x1p12f;
  }

  int64_t key_heads() const { return k.sizes[0] * k.sizes[1]; }
  int64_t multiply_adds() const { return key_heads() * rows * keys * (k.width() + v.width()); }

  // Fill `found` with `count` rows of a key head, from its row `first` on.
  void list_rows(int64_t key_head, int64_t first, int64_t count, Row* found) const {
    const int64_t batch = key_head / k.sizes[1], first_head = key_head % k.sizes[1] * group;
    for (int64_t at = 0, member = first % group, token = first / group; at < count; at++) {
      found[at] = {batch, first_head + member, token};
      if (++member == group) member = 0, token++;
    }
  }
};

// Notes whether it has been shown only ordinary numbers: no NaN, no infinity, and none whose products could overflow.
// Where NaN goes in ATen's attention depends on its blocking, so the kernels leave all other operands to it.
struct Magnitudes {
  Ints largest = {};

  void note(Vector values) {
    const Ints magnitude = (Ints)values & 0x7fffffff;  // the bits of positive floats are in the order of their values
    largest = magnitude > largest ? magnitude : largest;
  }

  bool are_ordinary() const { return !sum_of_lanes(largest < (Ints)splat(0x1p48f) ? Vector{} : splat(1)); }
};

// The elements of a boolean mask, which are read as the biases that they stand for.
struct Bool {
  using Element = uint8_t;
  INLINE float widen(Element value) { return value ? 0 : HIDDEN; }
  INLINE Vector read(const Element* from) {
    Ints flags;
    UNROLLED for (int lane = 0; lane < LANES; lane++) flags[lane] = from[lane];
    return flags == 0 ? splat(HIDDEN) : Vector{};
  }
};

struct BFloat16Pairs {
  using Element = Word;
  INLINE float widen(Element value) { return value; }
  INLINE Vector read(const Element* from) { return load<Vector>(from); }
};

// Copies rows into a buffer as float32 or as pairs, `pitch` words apart, and fills the last vector of each with zeros.
struct Reader {
  Magnitudes magnitudes;  // of all that it has read

  void read_rows(const Array& array, const char* const* rows, int64_t count, int64_t width, float* to, int64_t pitch) {
    with_type(array, [&](auto type) { copy<decltype(type)>(array, rows, count, width, to, pitch); });
  }

  // Writes a vector for each column of LANES dense rows, which must be at least LANES wide.
  void read_columns(const Array& array, const char* const* rows, int64_t width, float* to, int64_t pitch) {
    with_type(array, [&](auto type) { copy_transposed<decltype(type)>(rows, width, to, pitch); });
  }

  // Whole rows of keys or values, and then rows of zeros up to `filled` rows.
  NOT_INLINE void read_keys(const Array& array, const char* first, int64_t count, int64_t filled, float* to,
                            int64_t pitch) {
    constexpr int64_t AT_ONCE = 64;
    for (int64_t done = 0; done < count; done += AT_ONCE) {
      const char* rows[AT_ONCE];
      const int64_t more = smaller(AT_ONCE, count - done);
      for (int64_t at = 0; at < more; at++) rows[at] = first + (done + at) * array.strides[2];
      read_rows(array, rows, more, array.width(), to + done * pitch, pitch);
    }
    if (filled > count) memset(to + count * pitch, 0, (filled - count) * pitch * sizeof(float));
  }

 private:
  template <typename Use> INLINE void with_type(const Array& array, const Use& use) {
    if (array.type == FLOAT32) return use(Float32{});
    if (array.type == BFLOAT16) return use(BFloat16{});
    if constexpr (HAS_PAIRS) {
      if (array.type == BFLOAT16_PAIRS) return use(BFloat16Pairs{});
    }
    use(Bool{});
  }

  template <typename Type> INLINE Vector noted(Vector values, Magnitudes& found) {
    found.note(values);
    if (std::is_same_v<Type, BFloat16Pairs>) found.note((Vector)((Bits)values << 16));
    return values;
  }

  template <typename Type>
  NOT_INLINE void copy(const Array& array, const char* const* rows, int64_t count, int64_t width, float* to,
                       int64_t pitch) {
    using Element = typename Type::Element;
    const int64_t stride = array.strides[3], last = width - LANES;
    const bool has_vectors = array.has_dense_rows && last >= 0;
    Magnitudes found = magnitudes;
    for (int64_t row = 0; row < count; row++, to += pitch) {
      const Element* from = reinterpret_cast<const Element*>(rows[row]);
      if (width % LANES) store(to + padded(width) - LANES, Vector{});
      if (has_vectors) {  // the last of which may overlap the one before it
        for (int64_t at = 0; at < last; at += LANES) store(to + at, noted<Type>(Type::read(from + at), found));
        store(to + last, noted<Type>(Type::read(from + last), found));
        continue;
      }
      for (int64_t at = 0; at < width; at++) to[at] = Type::widen(*(const Element*)(rows[row] + at * stride));
      for (int64_t at = 0; at < width; at += LANES) noted<Type>(vector_at(to + at), found);
    }
    magnitudes = found;
  }

  template <typename Type>
  NOT_INLINE void copy_transposed(const char* const* rows, int64_t width, float* to, int64_t pitch) {
    Magnitudes found = magnitudes;
    for (int64_t next = 0; next < width; next += LANES) {
      const int64_t at = smaller(next, width - LANES);
      Vector square[LANES];
      UNROLLED for (int i = 0; i < LANES; i++) {
        square[i] = noted<Type>(Type::read(reinterpret_cast<const typename Type::Element*>(rows[i]) + at), found);
      }
      transpose(square);
      UNROLLED for (int i = 0; i < LANES; i++) store(to + (at + i) * pitch, square[i]);
    }
    magnitudes = found;
  }
};

// Write a row of an output, whose rows are dense, times a factor.
INLINE void write_row(int64_t type, int64_t width, const float* from, float factor, char* to) {
  for (int64_t at = 0; at < width; at += LANES) {
    if (type == FLOAT32) Float32::write(reinterpret_cast<float*>(to) + at, vector_at(from + at) * factor, width - at);
    else BFloat16::write(reinterpret_cast<uint16_t*>(to) + at, vector_at(from + at) * factor, width - at);
  }
}

// Replace each x <= 0 with e^x, within 2e-7. It gives exactly 0 below -88, and keeps NaN. This is a softmax's whole
// cost, so it is shorter than `exponential`, and takes several vectors through each step to hide the steps' latency.
template <int COUNT> INLINE void decay(Vector (&x)[COUNT]) {
  constexpr float LOG2_E = 1.44269504f, BIASED_ROUNDER = ROUNDER + 127;
  constexpr float SERIES[] = {0.00132647352f, 0.00967151754f, 0.0555073377f, 0.24022242f, 0.693146978f, 1};  // of 2^x
  static const volatile float FLOOR = -88;  // against a constant, GCC compares and blends rather than take a maximum
  const Vector floor = splat(FLOOR);
  Vector whole[COUNT], power[COUNT];
  UNROLLED for (int i = 0; i < COUNT; i++) x[i] = maximum(floor, x[i]);
  UNROLLED for (int i = 0; i < COUNT; i++) whole[i] = x[i] * LOG2_E + BIASED_ROUNDER;
  UNROLLED for (int i = 0; i < COUNT; i++) x[i] = x[i] * LOG2_E - (whole[i] - BIASED_ROUNDER);
  UNROLLED for (int i = 0; i < COUNT; i++) power[i] = x[i] * SERIES[0] + SERIES[1];
  UNROLLED for (int term = 2; term < 6; term++) {
    UNROLLED for (int i = 0; i < COUNT; i++) power[i] = power[i] * x[i] + SERIES[term];
  }
  UNROLLED for (int i = 0; i < COUNT; i++) x[i] = power[i] * (Vector)((Bits)whole[i] << 23);
}

INLINE Vector decayed(Vector x) {
  Vector one[] = {x};
  decay(one);
  return one[0];
}

}  // namespace
