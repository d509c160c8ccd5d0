// How a native kernel is called, from Python or from a piece that runs natively. This header is valid C too.
//
// An entry point touches no Python object and needs no GIL. Its operands are the tensor arguments of its op, in order
// and with lists flattened, followed by its outputs, which the caller has allocated.
#pragma once
#include <stdint.h>

typedef struct {
  void* data;  // null for an argument that is None, and perhaps for an empty tensor
  int64_t rank;
  const int64_t* sizes;
  const int64_t* strides;  // in elements
} Operand;

typedef struct {
  const Operand* operands;
  int64_t count;
  const int64_t* parameters;  // fixed when the kernel was bound to its call site
  int64_t threads;            // the most that it may use
} Call;

enum Status {
  DONE,
  DECLINED,  // it does not take these operands and has changed no input, so the reference kernel must run
  NO_MEMORY,
};

typedef int (*Entry)(const Call*);
