/* Stands for libcudart and libcuda: two H100s whose memory is the host's. It is preloaded, and computes nothing. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#include "driver_types.h"

enum { INVALID_IMAGE = 200, FILE_NOT_FOUND = 301, HOST = -1, CAPTURE_UNSUPPORTED = 900, CAPTURE_VOIDED = 901 };
static const size_t MEMORY = 80ull << 30;

/* What driver.py reads and sets. */
long stand_in_launches, stand_in_updates, stand_in_modules, stand_in_device_bytes, stand_in_pinned_bytes, stand_in_races;
int (*stand_in_interpret)(const char *ir, unsigned x, unsigned y, unsigned z, void **parameters, void *stream);
void (*stand_in_record_copy)(void *to, const void *from, size_t bytes);
long (*stand_in_work_recorded)(void);
int (*stand_in_begin)(void), (*stand_in_end)(void *graph), (*stand_in_replay)(void *graph, void *stream);
int (*stand_in_enable)(void *graph, long work, unsigned is_on);
int (*stand_in_update)(void *graph, long work, const char *ir, unsigned x, unsigned y, unsigned z, void **parameters);

#define SUCCEEDS(name) int name() { return 0; }
#define GIVES(name, value) int name(int *out) { *out = value; return 0; }
#define MAKES(name) int name(void **out) { *out = new_handle(); return 0; }

static void *new_handle(void) {
  static long last = 4096;
  return (void *)__sync_add_and_fetch(&last, 16);
}

/* Errors */

static __thread int last_error;
static int fail(int code) { return last_error = code; }

int cudaPeekAtLastError(void) { return last_error; }

int cudaGetLastError(void) {
  int code = last_error;
  last_error = 0;
  return code;
}

const char *cudaGetErrorString(int code) {
  switch (code) {
    case cudaErrorInvalidDeviceFunction: return "the stand-in cannot run one of ATen's own kernels";
    case FILE_NOT_FOUND: return "file not found";
    case cudaErrorInvalidResourceHandle: return "invalid resource handle";
    case cudaErrorIllegalAddress: return "an illegal memory access was encountered";
    case cudaErrorAssert: return "device-side assert triggered";
    case cudaErrorHostMemoryAlreadyRegistered: return "part or all of the requested memory range is already mapped";
    case cudaErrorMisalignedAddress: return "misaligned address";
    case CAPTURE_UNSUPPORTED: return "operation not permitted when stream is capturing";
    case CAPTURE_VOIDED: return "operation failed due to a previous error during capture";
    default: return "the stand-in does not support this call";
  }
}

const char *cudaGetErrorName(int code) { return "cudaErrorStandIn"; }

int cuGetErrorString(int code, const char **out) {
  *out = cudaGetErrorString(code);
  return 0;
}

/* Devices */

static __thread int device;

GIVES(cudaGetDeviceCount, 2) GIVES(cuDeviceGetCount, 2) GIVES(cudaGetDevice, device) GIVES(cuCtxGetDevice, device)
GIVES(cudaDriverGetVersion, 13000) GIVES(cudaRuntimeGetVersion, 13000) GIVES(cuDriverGetVersion, 13000)
GIVES(cudaDeviceCanAccessPeer, 0) MAKES(cuDevicePrimaryCtxRetain) MAKES(cuCtxGetCurrent)
SUCCEEDS(cuInit) SUCCEEDS(cuCtxSetCurrent) SUCCEEDS(cuCtxSetLimit) SUCCEEDS(cuCtxGetLimit)

int cudaSetDevice(int index) {
  device = index;
  return 0;
}

int cuDeviceGet(int *out, int index) {
  *out = index;
  return 0;
}

int cuDevicePrimaryCtxGetState(int index, unsigned *flags, int *is_active) {
  *flags = 0, *is_active = 1;
  return 0;
}

int cudaDeviceGetAttribute(int *out, unsigned which, int index) {
  static const int values[128] = {
      [cudaDevAttrMaxThreadsPerBlock] = 1024,
      [cudaDevAttrMaxSharedMemoryPerBlock] = 49152,
      [cudaDevAttrWarpSize] = 32,
      [cudaDevAttrMaxRegistersPerBlock] = 65536,
      [cudaDevAttrMaxRegistersPerMultiprocessor] = 65536,
      [cudaDevAttrClockRate] = 1980000,
      [cudaDevAttrMultiProcessorCount] = 132,
      [cudaDevAttrMemoryClockRate] = 2619000,
      [cudaDevAttrGlobalMemoryBusWidth] = 5120,
      [cudaDevAttrMaxThreadsPerMultiProcessor] = 2048,
      [cudaDevAttrComputeCapabilityMajor] = 9,
      [cudaDevAttrMaxSharedMemoryPerMultiprocessor] = 233472,
      [cudaDevAttrMaxSharedMemoryPerBlockOptin] = 232448,
  };
  *out = which < 128 ? values[which] : 0;
  return 0;
}

int cuDeviceGetAttribute(int *out, unsigned which, int index) { return cudaDeviceGetAttribute(out, which, index); }

int cudaGetDeviceProperties(struct cudaDeviceProp *out, int index) {
  *out = (struct cudaDeviceProp){
      .name = "NVIDIA H100 80GB HBM3", .uuid.bytes = {index + 1}, .major = 9, .multiProcessorCount = 132,
      .totalGlobalMem = MEMORY, .warpSize = 32, .maxThreadsPerBlock = 1024, .maxThreadsPerMultiProcessor = 2048,
      .regsPerMultiprocessor = 65536, .regsPerBlock = 65536, .l2CacheSize = 1 << 16, .memoryBusWidth = 5120,
      .sharedMemPerBlock = 49152, .sharedMemPerBlockOptin = 232448, .sharedMemPerMultiprocessor = 233472,
      .maxGridSize = {INT32_MAX, 65535, 65535}, .maxThreadsDim = {1024, 1024, 64},
  };
  return 0;
}

/* The order of graphs. Streams have none of their own here: all work that is not captured is done at once.

   On a GPU, each capture and each replay of torch's may write to the generator's offset, and replays share memory. So
   they are numbered, and one that is not ordered after the one before it counts as a race. */

typedef struct {
  long follows; /* the latest capture or replay that it is ordered after */
  double milliseconds;
} Stream, Event;

static long latest;
static Stream default_stream, host;

static Stream *stream_at(void *handle) { return (uintptr_t)handle <= 2 ? &default_stream : handle; }

static int follow(Stream *waiting, long number) {
  if (waiting->follows < number) waiting->follows = number;
  return 0;
}

static int take_turn(void *handle) {
  stand_in_races += stream_at(handle)->follows < latest && host.follows < latest;
  return follow(stream_at(handle), ++latest);
}

/* Captures */

static void *capturing;
static pthread_t capturing_thread;
static int capture_mode, is_voided;
static unsigned long long capture_id;
static __thread int thread_mode = cudaStreamCaptureModeGlobal;

/* A call that makes the host wait is refused during a capture, and voids it. */
static int host_waits(void) {
  is_voided |= capturing != NULL;
  return capturing ? fail(CAPTURE_UNSUPPORTED) : 0;
}

/* So is one that allocates or destroys something, unless the capture's mode or the thread's exempts it. */
static int is_unsafe(void) {
  if (!capturing || capture_mode == cudaStreamCaptureModeRelaxed || thread_mode == cudaStreamCaptureModeRelaxed) return 0;
  int is_global = capture_mode == cudaStreamCaptureModeGlobal && thread_mode == cudaStreamCaptureModeGlobal;
  return is_global || pthread_equal(capturing_thread, pthread_self()) ? host_waits() : 0;
}

int cudaThreadExchangeStreamCaptureMode(int *mode) {
  int before = thread_mode;
  thread_mode = *mode, *mode = before;
  return 0;
}

int cudaStreamIsCapturing(void *stream, int *out) {
  *out = stream && stream == capturing ? 1 + is_voided : 0;
  return 0;
}

static int begin_capture(void *stream, int mode) {
  if (capturing) return fail(cudaErrorIllegalState);
  capturing = stream, capturing_thread = pthread_self(), capture_mode = mode, is_voided = 0, capture_id++;
  return 0;
}

int cudaStreamBeginCapture(void *stream, int mode) { return begin_capture(stream, mode) ?: take_turn(stream); }

int cudaStreamEndCapture(void *stream, void **graph) {
  capturing = NULL, *graph = is_voided ? NULL : new_handle();
  return is_voided ? fail(CAPTURE_VOIDED) : 0;
}

int cudaStreamGetCaptureInfo(void *stream, int *status, unsigned long long *id, void **graph) {
  if (id) *id = capture_id;
  if (graph) *graph = new_handle();
  return cudaStreamIsCapturing(stream, status);
}

int cudaGraphGetNodes(void *graph, void *nodes, size_t *count) {
  *count = 1;
  return 0;
}

MAKES(cudaGraphInstantiate) MAKES(cudaGraphInstantiateWithFlags)
int cudaGraphLaunch(void *graph, void *stream) { return take_turn(stream); }
int cudaGraphDestroy(void *graph) { return is_unsafe(); }
int cudaGraphExecDestroy(void *graph) { return is_unsafe(); }

/* Streams and events */

SUCCEEDS(cudaStreamDestroy) SUCCEEDS(cudaStreamQuery)

int cudaStreamCreate(Stream **stream) { return !(*stream = calloc(1, sizeof(Stream))); }
int cudaStreamCreateWithFlags(Stream **stream) { return cudaStreamCreate(stream); }
int cudaStreamCreateWithPriority(Stream **stream) { return cudaStreamCreate(stream); }
int cuStreamCreate(Stream **stream) { return cudaStreamCreate(stream); }
int cudaStreamWaitEvent(void *stream, Event *event) { return follow(stream_at(stream), event->follows); }
int cudaEventQuery(Event *event) { return is_unsafe(); }

int cudaDeviceGetStreamPriorityRange(int *low, int *high) {
  *low = 0, *high = -5;
  return 0;
}

int cudaStreamGetPriority(void *stream, int *out) { return *out = 0; }
int cudaDeviceSynchronize(void) { return host_waits() ?: follow(&host, latest); }
int cudaEventSynchronize(Event *event) { return is_unsafe() ?: follow(&host, event->follows); }
int cudaEventCreate(Event **event) { return !(*event = calloc(1, sizeof(Event))); }
int cudaEventCreateWithFlags(Event **event) { return cudaEventCreate(event); }

int cudaStreamSynchronize(void *stream) {
  return (stream == capturing ? host_waits() : is_unsafe()) ?: follow(&host, stream_at(stream)->follows);
}

int cudaEventDestroy(Event *event) {
  free(event);
  return 0;
}

int cudaEventRecord(Event *event, void *stream) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  *event = (Event){stream_at(stream)->follows, now.tv_sec * 1e3 + now.tv_nsec / 1e6};
  return 0;
}

int cudaEventRecordWithFlags(Event *event, void *stream) { return cudaEventRecord(event, stream); }

int cudaEventElapsedTime(float *milliseconds, Event *start, Event *end) {
  *milliseconds = end->milliseconds - start->milliseconds;
  return 0;
}

/* Memory */

typedef struct {
  char *start;
  size_t bytes;
  int device;
} Block;

static Block blocks[1 << 16];
static int block_count;
static pthread_mutex_t blocks_lock = PTHREAD_MUTEX_INITIALIZER;

static Block *overlapping(const char *start, size_t bytes) {
  for (Block *each = blocks; each < blocks + block_count; each++)
    if (each->bytes && start < each->start + each->bytes && each->start < start + bytes) return each;
  return NULL;
}

Block *stand_in_block(const void *address) { return overlapping(address, 1); }

static long *total(int where) { return where == HOST ? &stand_in_pinned_bytes : &stand_in_device_bytes; }

static int add_block(void *start, size_t bytes, int where) {
  pthread_mutex_lock(&blocks_lock);
  Block *slot = blocks;
  while (slot->bytes) slot++;
  *slot = (Block){start, bytes, where};
  block_count += slot == blocks + block_count;
  *total(where) += bytes;
  pthread_mutex_unlock(&blocks_lock);
  return 0;
}

static size_t remove_block(void *start) {
  pthread_mutex_lock(&blocks_lock);
  Block *block = stand_in_block(start);
  size_t bytes = block ? block->bytes : 0;
  if (block) *total(block->device) -= bytes, block->bytes = 0;
  pthread_mutex_unlock(&blocks_lock);
  return bytes;
}

static int allocate(void **out, size_t bytes, int where) {
  *out = bytes ? mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0) : NULL;
  return *out == MAP_FAILED ? fail(cudaErrorMemoryAllocation) : add_block(*out, bytes, where);
}

int cudaMalloc(void **out, size_t bytes) { return is_unsafe() ?: allocate(out, bytes, device); }
int cudaHostAlloc(void **out, size_t bytes) { return is_unsafe() ?: allocate(out, bytes, HOST); }
int cudaFree(void *start) { return is_unsafe() ?: start ? munmap(start, remove_block(start)) : 0; }
int cudaFreeHost(void *start) { return cudaFree(start); }

int cudaHostUnregister(void *start) {
  return is_unsafe() ?: remove_block(start) ? 0 : fail(cudaErrorHostMemoryNotRegistered);
}

int cudaHostRegister(void *start, size_t bytes) {
  if (overlapping(start, bytes)) return fail(cudaErrorHostMemoryAlreadyRegistered);
  return is_unsafe() ?: add_block(start, bytes, HOST);
}

int cudaMemGetInfo(size_t *available, size_t *all) {
  *all = MEMORY, *available = MEMORY - stand_in_device_bytes;
  return 0;
}

int cudaPointerGetAttributes(struct cudaPointerAttributes *out, void *address) {
  Block *block = stand_in_block(address);
  *out = (struct cudaPointerAttributes){.devicePointer = address, .hostPointer = address};
  if (block && block->device == HOST) out->type = cudaMemoryTypeHost;
  if (block && block->device != HOST) out->type = cudaMemoryTypeDevice, out->device = block->device;
  return 0;
}

int cuPointerGetAttribute(void **out, int which, void *address) {
  *out = address;
  return stand_in_block(address) ? 0 : cudaErrorInvalidValue;
}

int cudaMemcpyAsync(void *to, const void *from, size_t bytes, int kind, void *stream) {
  if (stream && stream == capturing) stand_in_record_copy(to, from, bytes);
  else memmove(to, from, bytes);
  return 0;
}

int cudaMemcpy(void *to, const void *from, size_t bytes) {
  memmove(to, from, bytes);
  return host_waits();
}

/* ATen's own kernels. aten.py takes their place, so reaching one is an error. */

SUCCEEDS(cudaFuncSetAttribute) SUCCEEDS(cudaFuncGetAttributes)
unsigned __cudaPushCallConfiguration() { return fail(cudaErrorInvalidDeviceFunction); }

/* cuBLAS's handles, so that torch's own code keeps their workspaces. aten.py does the products. */

static __thread void *workspace;

SUCCEEDS(cublasDestroy_v2) SUCCEEDS(cublasSetStream_v2) SUCCEEDS(cublasSetMathMode)
int cublasCreate_v2(void **handle) { return is_unsafe() || !(*handle = new_handle()); }
void *stand_in_workspace(void) { return workspace; }

int cublasSetWorkspace_v2(void *handle, void *start) {
  workspace = start;
  return 0;
}

/* Triton's kernels. A module is a real cubin, and its function is the IR that kernels.py has put behind it. */

typedef struct {
  char *ir;
  int device;
} Function;

SUCCEEDS(cuFuncSetAttribute) SUCCEEDS(cuFuncSetCacheConfig) SUCCEEDS(cuModuleUnload)

int cuModuleLoadData(Function **out, const char *image) {
  uint32_t ir_offset;
  memcpy(&ir_offset, image + 12, sizeof ir_offset); /* in the padding of the ELF header */
  if (memcmp(image, "\177ELF", 4) || !ir_offset) return INVALID_IMAGE;
  *out = malloc(sizeof(Function));
  **out = (Function){strdup(image + ir_offset), device};
  stand_in_modules++;
  return 0;
}

int cuModuleLoad(Function **out, const char *path) {
  FILE *file = fopen(path, "rb");
  if (!file) return FILE_NOT_FOUND;
  fseek(file, 0, SEEK_END);
  size_t bytes = ftell(file);
  rewind(file);
  char *image = calloc(bytes + 16, 1);
  int status = fread(image, 1, bytes, file) == bytes ? cuModuleLoadData(out, image) : INVALID_IMAGE;
  free(image);
  fclose(file);
  return status;
}

int cuModuleGetFunction(Function **out, Function *module) {
  *out = module;
  return 0;
}

int cuFuncGetAttribute(int *out, int which) {
  enum { MAX_THREADS_PER_BLOCK = 0, REGISTERS = 4 };
  *out = which == MAX_THREADS_PER_BLOCK ? 1024 : which == REGISTERS ? 32 : 0;
  return 0;
}

/* A kernel in a graph. `work` is its place among the graph's work in driver.py. */
typedef struct {
  Function *function;
  long work;
} Node;

static Node *latest_node;

static int is_bad_grid(unsigned x, unsigned y, unsigned z) { return !(x && y && z) || y > 65535 || z > 65535; }

int cuLaunchKernel(Function *function, unsigned x, unsigned y, unsigned z, unsigned threads_x, unsigned threads_y,
                   unsigned threads_z, unsigned shared, void *stream, void **parameters) {
  if (function->device != device) return cudaErrorInvalidResourceHandle;
  if (is_bad_grid(x, y, z)) return cudaErrorInvalidValue;
  if (stream && stream == capturing) *(latest_node = malloc(sizeof(Node))) = (Node){function, stand_in_work_recorded()};
  stand_in_launches++;
  return stand_in_interpret ? stand_in_interpret(function->ir, x, y, z, parameters, stream) : 0;
}

typedef struct {
  unsigned grid[3], threads[3], shared;
  void *stream;
} Launch;

int cuLaunchKernelEx(const Launch *launch, Function *function, void **parameters) {
  const unsigned *grid = launch->grid;
  return cuLaunchKernel(function, grid[0], grid[1], grid[2], 0, 0, 0, 0, launch->stream, parameters);
}

/* Graphs made through the driver's API. A graph and its executable have one handle, by which driver.py keeps its work. */

typedef struct {
  Function *function;
  unsigned grid[3], threads[3], shared;
  void **parameters, **extra;
} NodeParameters;

int cuThreadExchangeStreamCaptureMode(int *mode) { return cudaThreadExchangeStreamCaptureMode(mode); }
int cuStreamBeginCapture_v2(void *stream, int mode) { return begin_capture(stream, mode) ?: stand_in_begin(); }
int cuGraphLaunch(void *graph, void *stream) { return stand_in_replay(graph, stream); }
int cuGraphDestroy(void *graph) { return is_unsafe(); }
int cuGraphExecDestroy(void *graph) { return is_unsafe(); }
int cuGraphNodeSetEnabled(void *graph, Node *node, unsigned is_on) { return stand_in_enable(graph, node->work, is_on); }

int cuStreamEndCapture(void *stream, void **graph) {
  int status = cudaStreamEndCapture(stream, graph);
  last_error = 0; /* which is the runtime's alone */
  return stand_in_end(*graph) ?: status;
}

int cuGraphInstantiateWithFlags(void **executable, void *graph) {
  *executable = graph;
  return 0;
}

int cuStreamGetCaptureInfo_v2(void *stream, int *status, void *id, void *graph, Node ***nodes, size_t *count) {
  *nodes = &latest_node, *count = 1;
  return cudaStreamIsCapturing(stream, status);
}

int cuGraphKernelNodeGetParams(Node *node, NodeParameters *out) {
  *out = (NodeParameters){node->function};
  return 0;
}

int cuGraphExecKernelNodeSetParams(void *graph, Node *node, const NodeParameters *given) {
  const unsigned *grid = given->grid;
  if (given->function != node->function || is_bad_grid(grid[0], grid[1], grid[2])) return cudaErrorInvalidValue;
  stand_in_updates++;
  if (!stand_in_interpret) return 0;
  return stand_in_update(graph, node->work, node->function->ir, grid[0], grid[1], grid[2], given->parameters);
}

/* How torch finds the driver's functions. */

static int unsupported(void) { return cudaErrorNotSupported; }

int cudaGetDriverEntryPoint(const char *name, void **out, unsigned long long flags, int *status) {
  Dl_info self;
  dladdr(unsupported, &self);
  *out = dlsym(dlopen(self.dli_fname, RTLD_LAZY), name) ?: (void *)unsupported;
  if (status) *status = 0;
  return 0;
}

int cudaGetDriverEntryPointByVersion(const char *name, void **out, unsigned version, unsigned long long flags,
                                     int *status) {
  return cudaGetDriverEntryPoint(name, out, flags, status);
}
