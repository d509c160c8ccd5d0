// A factor of a product: where its elements lie, and how they become words.
#pragma once
#include "tile.h"

namespace {

struct Matrix;

struct Block {  // of a matrix
  Range rows, words;
};

// Writes a block as words, filling the last vector of each line with zeros. The lines are `pitch` vectors apart.
typedef void (*Decoder)(const Matrix&, const Block&, Vector* to, int64_t pitch);

// How the elements of a matrix become words.
struct Format {
  int64_t element_bytes, terms_in_word;
  bool is_verbatim;  // whether the elements of a dense row are its words already
  Decoder by_rows;   // for dense rows. A line is a row
  Decoder by_terms;  // for a matrix that is stored term by term. A line is one word of each row
};

struct Quantisation {
  Floats scales;
  const int8_t* zeros;       // may be null
  int64_t groups, group;     // how many a row has, and their length
  int64_t scale_step;        // from one row's scales to the next one's, which is 0 if all share one
  int64_t packed_block;      // the rows in a block of ATen's int4 layout
  const uint32_t* excesses;  // for rows of x that were rounded: what each of a row's sums is too large by
};

// x or a weight. Its rows are those of x, or the columns of the result. One of the two steps is 1.
struct Matrix {
  const char* data;
  int64_t rows, terms, row_step, term_step;
  const Format* format;
  Quantisation quantisation;

  bool has_dense_rows() const { return term_step == 1; }
  int64_t words() const { return divide_up(terms, format->terms_in_word); }
  int64_t row_bytes() const { return row_step * format->element_bytes; }
  const char* at(int64_t row, int64_t term) const {
    return data + (row * row_step + term * term_step) * format->element_bytes;
  }

  // Whether words can be read where they lie, along its dense dim.
  bool is_words() const {
    const int64_t together = format->terms_in_word;
    return format->is_verbatim && (together == 1 || (has_dense_rows() && terms % together == 0));
  }

  ALWAYS_INLINE Range terms_of(Range words) const {
    return {words.begin * format->terms_in_word, smaller(terms, words.end * format->terms_in_word)};
  }

  ALWAYS_INLINE Lines lines_of(const Block& block) const {
    const Range inner = terms_of(block.words);
    const char* first = at(block.rows.begin, inner.begin);
    const int64_t size = format->element_bytes;
    if (has_dense_rows()) return {first, block.rows.size(), inner.size() * size, row_step * size};
    return {first, inner.size(), block.rows.size() * size, term_step * size};
  }
};

}  // namespace
