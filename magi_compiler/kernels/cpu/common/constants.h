// Numbers that the kernels share with Python. kernels/constants.py reads them from this file, so keep to its two forms.
#pragma once

namespace {

constexpr int MAX_SIBLINGS = 8;  // products that share one x at one call site

enum Activation { NONE, RELU, GELU, GELU_TANH, SILU, RELU6, HARDSWISH };

enum ElementType { FLOAT32, BFLOAT16, BOOL, BFLOAT16_PAIRS };

}  // namespace
