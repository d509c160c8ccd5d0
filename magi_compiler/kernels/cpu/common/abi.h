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

// Memory that a thread reads side by side: `count` streams of `bytes` each, whose starts are `apart` bytes apart.
typedef struct {
  const char* first;
  int64_t bytes, count, apart;
} Streams;

// A parallel part of a kernel. Kernels make one with `in_parallel` in threads.h.
typedef struct Job {
  int threads;                            // the most that may take part
  void (*work)(struct Job*, int thread);  // returns when nothing is left to start, whichever other threads came
  Streams (*first_reads)(const struct Job*, int thread);  // the weights that a thread starts with; may be null
} Job;

// Threads that wait for jobs. `share` works on one as thread 0, and returns when all who joined in have finished.
typedef struct Team {
  void (*share)(struct Team*, Job*);
  int is_open;  // whether the caller is inside their parallel region
} Team;

enum Device { HOST, CUDA };

typedef struct {
  const Operand* operands;
  int64_t count;
  const int64_t* parameters;  // fixed when the kernel was bound to its call site
  int64_t threads;            // the most that it may use
  Team* team;                 // null if each job must start a parallel region of its own
  enum Device device;         // that holds the operands. The registry offers a kernel only for its own device
} Call;

enum Status {
  DONE,
  DECLINED,  // it does not take these operands and has changed no input, so the reference kernel must run
  NO_MEMORY,
  // Only Inductor's kernels give these two.
  FAILED,
  NEEDS_OWN_REGION,  // it has done nothing, and must be called again outside the team's parallel region
};

typedef int (*Entry)(const Call*);

// One of Inductor's fused kernels, as backends/inductor/cpp/bindings.py wraps it. It sets `message` if it has FAILED.
typedef union {
  void* pointer;
  int64_t integer;
  double real;
} Argument;

typedef int (*FusedEntry)(const Argument*, Team*, const char** message);
