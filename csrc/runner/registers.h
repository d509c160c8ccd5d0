// A call's integers: computing the registers from the inputs, and deciding whether the plan serves this call.
#pragma once
#include "plan.h"

namespace {

// Python's `//` and `%`, which round down. The divisor is positive.
int64_t floor_divide(int64_t a, int64_t b) { return a / b - (a % b < 0); }
int64_t modulo(int64_t a, int64_t b) { return a % b + (a % b < 0 ? b : 0); }

// Python's `int.bit_length`.
int bit_length(int64_t size) { return size ? 64 - __builtin_clzll(size < 0 ? -uint64_t(size) : size) : 0; }

bool read_integer(PyObject* input, int64_t& number) {
  int overflow = !PyLong_Check(input);
  if (!overflow) number = PyLong_AsLongLongAndOverflow(input, &overflow);
  return !overflow;
}

// False if an input is not a plain integer, a result is out of range, or one of the plan's `zeros` is not 0.
bool evaluate(const Plan& plan, PyObject* const* inputs, int64_t* registers) {
  for (const auto& [op, number, left, right] : plan.arithmetic) {
    int64_t& result = registers[number];
    if (op == INPUT) {
      if (!read_integer(inputs[left], result)) return false;
      continue;
    }
    const int64_t a = registers[left], b = registers[right];
    if (op == ADD && __builtin_add_overflow(a, b, &result)) return false;
    if (op == MULTIPLY && __builtin_mul_overflow(a, b, &result)) return false;
    if (op == FLOOR_DIVIDE || op == MODULO) {
      if (b <= 0) return false;
      result = op == MODULO ? modulo(a, b) : floor_divide(a, b);
    }
    if (op == MINIMUM || op == MAXIMUM) result = op == MINIMUM ? std::min(a, b) : std::max(a, b);
  }
  return std::all_of(plan.zeros.begin(), plan.zeros.end(), [&](int32_t number) { return registers[number] == 0; });
}

// Whether the gate in runtime/check/gate.py lets this class of sizes through. -1 after an error.
int passes_gate(const Plan& plan, PyObject* const* inputs) {
  if (plan.passed == Py_None) return true;
  PyObject* size_class = PyTuple_New(plan.gated.size());
  if (!size_class) return -1;
  int passes = true;
  for (size_t i = 0; passes && i < plan.gated.size(); i++) {
    int64_t size = 0;
    passes = read_integer(inputs[plan.gated[i]], size);
    PyTuple_SET_ITEM(size_class, i, PyLong_FromLong(bit_length(size)));  // a small int, so it is not allocated
  }
  if (passes) passes = PySet_Contains(plan.passed, size_class);
  Py_DECREF(size_class);
  return passes;
}

}  // namespace
