// What happens to the sums of a product: the bias, the activation, the gate and the residual, and then the store.
#pragma once
#include "problem.h"

namespace {

struct Sums {  // of a part of the result. Each row of them fills whole vectors, and an epilogue may overwrite them
  Vector* data;
  int64_t pitch;
  Range rows, columns;
};

typedef void (*Epilogue)(const Problem&, const Product&, const Sums&);

template <typename T> NOT_INLINE void finish(const Problem& p, const Product& product, const Sums& sums) {
  using Element = typename T::Element;
  const int64_t activation = product.activation, column = sums.columns.begin, count = sums.columns.size();
  const Element* bias = product.bias ? (const Element*)product.bias + column : nullptr;
  const Vector* line = sums.data;
  for (int64_t index = sums.rows.begin; index < sums.rows.end; index++, line += sums.pitch) {
    const int64_t row = p.place_of(index);
    auto start = [&](const Rows& rows) { return rows.data ? (Element*)rows.data + row * rows.step + column : nullptr; };
    const Element *gate = start(product.gate), *residual = start(product.residual);
    Element* out = start(product.out);
    for (int64_t at = 0; at < count; at += LANES) {
      const int64_t lanes = count - at;
      Vector value = line[uint64_t(at) / LANES];
      if (bias) value += T::read(bias + at, lanes);
      value = activate(value, activation);
      if (gate) value *= T::read(gate + at, lanes);
      if (residual) value += T::read(residual + at, lanes);
      T::write(out + at, value, lanes);
    }
  }
}

}  // namespace
