// Scratch memory for kernels.
#pragma once
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>

namespace {

// Memory that the calling thread keeps from call to call, so that it costs no page faults. A kernel must bound what it
// asks for, and hand a slice to each worker. It is aligned to a cache line, and null if there is not enough.
// A later call for the same BUFFER may free it.
template <int BUFFER = 0> inline void* scratch(int64_t bytes) {
  static thread_local struct Kept {
    void* data = nullptr;
    int64_t bytes = 0;
    ~Kept() { free(data); }
  } kept;
  if (bytes > kept.bytes || !kept.data) {
    const int64_t huge_page = 2 << 20, alignment = bytes > huge_page / 8 ? huge_page : 64;
    free(kept.data);
    kept.bytes = (bytes / alignment + 1) * alignment;
    kept.data = aligned_alloc(alignment, kept.bytes);
#ifdef MADV_HUGEPAGE
    if (kept.data && alignment == huge_page) madvise(kept.data, kept.bytes, MADV_HUGEPAGE);
#endif
  }
  return kept.data;
}

// Hands out parts of a buffer, each on cache lines of its own. Used with no buffer, it only adds up their sizes.
struct Carver {
  char* buffer = nullptr;
  int64_t bytes = 0;

  template <typename T = float> T* take(int64_t count) {
    const int64_t start = bytes;
    bytes += (count * sizeof(T) + 63) & -64;
    return buffer ? (T*)(buffer + start) : nullptr;
  }
};

}  // namespace
