// Decoding a block of a matrix into words, and laying them out as a microkernel reads them.
#pragma once
#include "matrix.h"

namespace {

constexpr int STRIP = 48;           // rows that are transposed together: a multiple of MR and of LANES
constexpr int STAGED_VECTORS = 16;  // of each row, where a block is decoded before it is transposed

template <typename Reader> NOT_INLINE void decode(const Matrix& m, const Block& block, Vector* to, int64_t pitch) {
  const Lines lines = m.lines_of(block);
  using Element = typename Reader::Element;
  constexpr int64_t STEP = LANES * Reader::TERMS;
  const int64_t elements = lines.bytes / sizeof(Element), whole = elements / STEP;
  for (int64_t line = 0; line < lines.count; line++, to += pitch) {
    const Element* from = (const Element*)lines.at(line);
    for (int64_t v = 0; v < whole; v++) to[v] = Reader::read(from + v * STEP);
    if (elements % STEP) to[whole] = read_part<Reader>(from + whole * STEP, elements % STEP);
  }
}

inline void decode_pairs_of_lines(const Matrix& m, const Block& block, Vector* to, int64_t pitch) {
  const Lines lines = m.lines_of(block);
  const int64_t rows = block.rows.size();
  for (int64_t line = 0; line < lines.count; line += 2, to += pitch) {
    const uint16_t *first = (const uint16_t*)lines.at(line), *second = first + m.term_step;
    for (int64_t at = 0; at < rows; at += LANES) {
      if (line + 1 < lines.count) to[at / LANES] = paired(first + at, second + at, rows - at);
      else to[at / LANES] = (Vector)BFloat16::extended(first + at, rows - at);
    }
  }
}

template <typename Reader>
constexpr Format FORMAT = {sizeof(typename Reader::Element), Reader::TERMS, Reader::IS_VERBATIM, decode<Reader>,
                           Reader::TERMS == 1 ? decode<Reader> : decode_pairs_of_lines};

// Writes a vector for each word of up to LANES lines. The last line stands in for those that are missing.
NOT_INLINE void transpose_words(const Lines& lines, Vector* to, int64_t pitch) {
  const char* const first = lines.first;
  const int64_t words = lines.bytes / sizeof(Word), step = lines.step, last = lines.count - 1;
  int64_t word = 0;
  for (; last >= LANES - 1 && word + LANES <= words; word += LANES) {
    Vector square[LANES];
    UNROLLED for (int i = 0; i < LANES; i++) square[i] = load<Vector>((const Word*)(first + i * step) + word);
    transpose(square);
    UNROLLED for (int i = 0; i < LANES; i++) to[(word + i) * pitch] = square[i];
  }
  for (; word < words; word += LANES) {
    const int64_t count = smaller(LANES, words - word);
    Vector square[LANES];
    ROLLED for (int i = 0; i < LANES; i++) {
      square[i] = load<Vector>((const Word*)(first + smaller(i, last) * step) + word, count);
    }
    transpose(square);
    ROLLED for (int64_t i = 0; i < count; i++) to[(word + i) * pitch] = square[i];
  }
}

// The same for a block of a matrix, which has up to LANES lines of up to STAGED_VECTORS vectors unless it is words.
NOT_INLINE void transpose_block(const Matrix& m, const Block& block, Vector* to, int64_t pitch) {
  if (m.is_words()) return transpose_words(m.lines_of(block), to, pitch);
  Vector staged[LANES][STAGED_VECTORS];
  const bool is_dense = m.has_dense_rows();
  (is_dense ? m.format->by_rows : m.format->by_terms)(m, block, staged[0], STAGED_VECTORS);
  const int64_t lines = (is_dense ? block.rows : block.words).size();
  const int64_t words = (is_dense ? block.words : block.rows).size();
  transpose_words({(const char*)staged, lines, words * int64_t(sizeof(Word)), sizeof staged[0]}, to, pitch);
}

// Writes a block as a panel, which has a line of `vectors` for each word.
inline void pack_panel(const Matrix& m, const Block& block, Vector* panel, int64_t vectors) {
  if (!m.has_dense_rows()) return m.format->by_terms(m, block, panel, vectors);
  const int64_t together = m.is_words() ? block.words.size() : STAGED_VECTORS * LANES;
  for (int64_t row = block.rows.begin; row < block.rows.end; row += LANES, panel++) {
    for (int64_t word = block.words.begin; word < block.words.end; word += together) {
      const Block part{{row, smaller(row + LANES, block.rows.end)}, {word, smaller(word + together, block.words.end)}};
      transpose_block(m, part, panel + (word - block.words.begin) * vectors, vectors);
    }
  }
}

// Writes a block of up to STRIP rows as dense rows, from which words can be broadcast.
inline void copy_rows(const Matrix& m, const Block& block, Vector* to, int64_t pitch) {
  if (m.has_dense_rows()) return m.format->by_rows(m, block, to, pitch);
  for (int64_t word = block.words.begin; word < block.words.end; word += LANES, to++) {
    transpose_block(m, {block.rows, {word, smaller(word + LANES, block.words.end)}}, to, pitch);
  }
}

}  // namespace
