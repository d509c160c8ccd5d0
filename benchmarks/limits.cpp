// Loops that do nothing but multiply-add and read. Their speed is the limit that the benchmarks compare with.
#include <omp.h>
#include <stdint.h>

#if defined(__AVX512F__)
constexpr int BYTES = 64, SUMS = 24;
#elif defined(__AVX__)
constexpr int BYTES = 32, SUMS = 12;
#elif defined(__aarch64__)
constexpr int BYTES = 16, SUMS = 24;
#else
constexpr int BYTES = 16, SUMS = 12;
#endif
typedef float Floats __attribute__((vector_size(BYTES)));
typedef uint64_t Words __attribute__((vector_size(BYTES), aligned(1), may_alias));

// Results are stored here so that the compiler cannot drop the work.
static thread_local volatile double result;

// Each thread updates SUMS independent vectors, which hides the latency of a multiply-add and fits the registers.
// Returns the number of floating-point operations that were done.
extern "C" int64_t multiply_add(int64_t steps, float factor, int threads) {
    int64_t operations = 0;
#pragma omp parallel num_threads(threads) reduction(+ : operations)
    {
        Floats sums[SUMS], total = {};
#pragma GCC unroll 24
        for (int i = 0; i < SUMS; i++) sums[i] = Floats{} + factor * i;
        for (int64_t step = 0; step < steps; step++) {
#pragma GCC unroll 24
            for (int i = 0; i < SUMS; i++) sums[i] = sums[i] * factor + factor;
        }
#pragma GCC unroll 24
        for (int i = 0; i < SUMS; i++) total += sums[i];
        for (int lane = 0; lane < BYTES / 4; lane++) result = result + total[lane];
        operations += 2 * steps * SUMS * (BYTES / 4);
    }
    return operations;
}

#ifdef __AVX512BF16__
// The same with the instruction that multiplies pairs of bfloat16.
extern "C" int64_t multiply_add_pairs(int64_t steps, float factor, int threads) {
    int64_t operations = 0;
#pragma omp parallel num_threads(threads) reduction(+ : operations)
    {
        Floats sums[SUMS] = {}, pairs = Floats{} + factor;
        for (int64_t step = 0; step < steps; step++) {
#pragma GCC unroll 24
            for (int i = 0; i < SUMS; i++) asm volatile("vdpbf16ps %1, %1, %0" : "+v"(sums[i]) : "v"(pairs));
        }
        operations += 4 * steps * SUMS * (BYTES / 4);
    }
    return operations;
}
#endif

// Reads each buffer once, but for a tail of less than one vector for each stream. Each thread follows several streams
// at a time, since one stream does not keep enough reads in flight. Each needs a load instruction of its own, by
// which the hardware's prefetcher tells them apart.
extern "C" void read_buffers(const Words* const* buffers, const int64_t* bytes, int64_t count, int threads) {
    constexpr int STREAMS = 4;
#pragma omp parallel num_threads(threads)
    {
        Words total = {};
        for (int64_t buffer = 0; buffer < count; buffer++) {
            const int64_t length = bytes[buffer] / BYTES / STREAMS / omp_get_num_threads();
            const Words* part = buffers[buffer] + omp_get_thread_num() * STREAMS * length;
            for (int64_t i = 0; i < length; i++) {
#pragma GCC unroll 4
                for (int stream = 0; stream < STREAMS; stream++) total ^= part[stream * length + i];
            }
        }
        for (int lane = 0; lane < BYTES / 8; lane++) result = result + total[lane];
    }
}
