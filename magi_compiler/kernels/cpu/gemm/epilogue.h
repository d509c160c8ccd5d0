// What happens to the sums of a product: the bias, the activation, the gate and the residual, and then the store.
#pragma once
#include "../common/activations.h"
#include "problem.h"

namespace {

struct Sums {  // of a part of the result. Each row of them fills whole vectors, and an epilogue may overwrite them
  Vector* data;
  int64_t pitch;
  Range rows, columns;
};

typedef void (*Epilogue)(const Problem&, const Product&, const Sums&);

constexpr int FINISHED_TOGETHER = 4;  // vectors

template <typename T> struct ResultRow {  // where each operand of the epilogue has the first column of the sums
  const typename T::Element *bias, *gate, *residual;
  typename T::Element* out;

  // Finishes COUNT vectors from column `at` on. Only a single one may have fewer than all its lanes.
  template <int COUNT>
  ALWAYS_INLINE void finish(const Vector* sums, const Activator& activate, int64_t at, int64_t lanes = LANES) const {
    Vector values[COUNT];
    UNROLLED for (int i = 0; i < COUNT; i++) values[i] = sums[i];
    if (bias) UNROLLED for (int i = 0; i < COUNT; i++) values[i] += T::read(bias + at + i * LANES, lanes);
    activate(values);
    if (gate) UNROLLED for (int i = 0; i < COUNT; i++) values[i] *= T::read(gate + at + i * LANES, lanes);
    if (residual) UNROLLED for (int i = 0; i < COUNT; i++) values[i] += T::read(residual + at + i * LANES, lanes);
    UNROLLED for (int i = 0; i < COUNT; i++) T::write(out + at + i * LANES, values[i], lanes);
  }
};

template <typename T> NOT_INLINE void finish(const Problem& p, const Product& product, const Sums& sums) {
  using Element = typename T::Element;
  const int64_t column = sums.columns.begin, count = sums.columns.size();
  const Activator activate(product.activation);
  const Element* bias = product.bias ? (const Element*)product.bias + column : nullptr;
  for (int64_t index = sums.rows.begin; index < sums.rows.end; index++) {
    const int64_t row = p.place_of(index);
    auto start = [&](const Rows& rows) { return rows.data ? (Element*)rows.data + row * rows.step + column : nullptr; };
    const ResultRow<T> result{bias, start(product.gate), start(product.residual), start(product.out)};
    const Vector* from = sums.data + (index - sums.rows.begin) * sums.pitch;
    int64_t at = 0;
    for (; at + FINISHED_TOGETHER * LANES <= count; at += FINISHED_TOGETHER * LANES, from += FINISHED_TOGETHER) {
      result.template finish<FINISHED_TOGETHER>(from, activate, at);
    }
    for (; at < count; at += LANES, from++) result.template finish<1>(from, activate, at, count - at);
  }
}

}  // namespace
