// The operands of `out = activation(x @ weight^T + bias) * gate + residual`, for one or several weights.
#pragma once
#include "../common/abi.h"
#include "../common/constants.h"
#include "matrix.h"

namespace {

constexpr int64_t THREAD_WORK = 1 << 17;  // multiplications that are worth a thread

struct Rows {  // a matrix like the result, whose rows are dense
  char* data;
  int64_t step;
};

struct Product {
  Matrix weight;
  const void* bias;
  Rows gate, residual, out;
  int64_t activation;
};

struct Problem {
  Matrix x;
  int64_t count, result_bytes;  // the products, and the size of an element of their results
  int threads;
  Product products[MAX_SIBLINGS];
  // If some rows are left out (live_rows.h): where each of the others lies in the results, and whether in x too.
  const int64_t* places = nullptr;
  bool is_x_spread = false;

  int64_t place_of(int64_t row) const { return places ? places[row] : row; }

  int64_t columns() const {
    int64_t total = 0;
    for (int64_t i = 0; i < count; i++) total += products[i].weight.rows;
    return total;
  }

  int64_t dense_weights() const {
    int64_t total = 0;
    for (int64_t i = 0; i < count; i++) total += products[i].weight.has_dense_rows();
    return total;
  }
};

struct Parameters {  // as in_place.py writes them
  int64_t x, are_weights_transposed, count;
  struct {
    int64_t weight, bias, gate, residual, out, out_column, activation;  // positions among the operands, or -1
  } products[MAX_SIBLINGS];
};

// The stride of a dim of size 1 means nothing. Returns false if neither dim is dense.
bool read_matrix(const Operand& operand, bool is_transposed, Matrix& m) {
  const int rows = is_transposed, terms = !is_transposed;
  m.data = (const char*)operand.data, m.rows = operand.sizes[rows], m.terms = operand.sizes[terms];
  m.term_step = m.terms == 1 ? 1 : operand.strides[terms];
  m.row_step = m.rows == 1 ? !m.has_dense_rows() : operand.strides[rows];
  return m.term_step == 1 || m.row_step == 1;
}

bool read_rows(const Call& call, int64_t position, int64_t skipped_bytes, Rows& rows) {
  rows = {nullptr, 0};
  if (position < 0 || !call.operands[position].data) return true;
  const Operand& matrix = call.operands[position];
  rows = {(char*)matrix.data + skipped_bytes, matrix.strides[0]};
  return matrix.sizes[1] == 1 || matrix.strides[1] == 1;
}

// Fills in all but the formats and the quantisation. Returns whether the kernels take these operands.
bool read_problem(const Call& call, const Parameters& given, int64_t result_bytes, Problem& p) {
  bool fits = read_matrix(call.operands[given.x], false, p.x);
  p.count = given.count, p.result_bytes = result_bytes;
  for (int64_t i = 0; i < p.count; i++) {
    const auto& at = given.products[i];
    Product& product = p.products[i];
    const Operand* bias = at.bias < 0 ? nullptr : &call.operands[at.bias];
    product.bias = bias ? bias->data : nullptr;
    product.activation = at.activation;
    fits &= read_matrix(call.operands[at.weight], given.are_weights_transposed, product.weight) &&
            (!product.bias || bias->sizes[0] == 1 || bias->strides[0] == 1) &&
            read_rows(call, at.gate, 0, product.gate) && read_rows(call, at.residual, 0, product.residual) &&
            read_rows(call, at.out, at.out_column * result_bytes, product.out);
  }
  p.threads = threads_for(larger(p.x.rows, 8) * p.columns() * p.x.terms, THREAD_WORK, call.threads);
  return fits && p.x.terms > 0 && p.columns() > 0;
}

}  // namespace
