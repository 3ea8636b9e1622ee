// The CUDA language, as far as a C++ compiler needs it to build a kernel's unchanged source.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "cuda_fp16.h"

namespace stand_in {

struct Index {
    unsigned x, y, z;
};

struct Kernel {
    std::string name;
    std::vector<size_t> parameter_sizes;
    // Copies a launch's arguments, and gives what each of its threads runs.
    std::function<std::function<void()>(void **)> bind;
    unsigned most_threads;
    size_t most_shared = 48 << 10;
};

std::vector<Kernel> &kernels();
void run_grid(unsigned blocks, unsigned threads, size_t shared, const std::function<void()> &thread);
// Gives `bits` to the warp and takes those of `lane`, once all 32 have given theirs.
uint64_t exchange(unsigned mask, uint64_t bits, unsigned lane);
void wait_for_block();
// Ends the process, for what a real device would get wrong or fault on.
[[noreturn]] void misuse(const std::string &what);
void require_on_device(const void *address, size_t len);
// The launch's dynamic shared memory.
void require_shared(const void *address, size_t len);
// Makes this thread's background copies, all but those of its last `left` groups.
void finish_copies(size_t left);

template <class To, class From> To bit_cast(From from) {
    To to{};
    std::memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
    return to;
}

template <class... Parameters, size_t... At>
std::function<void()> with_arguments(void (*kernel)(Parameters...), void **arguments, std::index_sequence<At...>) {
    return [kernel, copies = std::make_tuple(*static_cast<Parameters *>(arguments[At])...)] { std::apply(kernel, copies); };
}

template <class... Parameters> bool add_kernel(const char *name, void (*kernel)(Parameters...), unsigned most_threads = 1024, int = 1) {
    auto bound = [kernel](void **arguments) { return with_arguments(kernel, arguments, std::index_sequence_for<Parameters...>()); };
    kernels().push_back({name, {sizeof(Parameters)...}, bound, most_threads});
    return true;
}

}  // namespace stand_in

#define STAND_IN_KERNEL(name) static const bool name##_is_added = stand_in::add_kernel(#name, name)

#define STAND_IN
#define KERNEL(name, Arguments, ...)                                                    \
    static void name(Arguments);                                                        \
    static const bool name##_is_added = stand_in::add_kernel(#name, name, __VA_ARGS__); \
    static void name(const Arguments job)

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __align__(bytes)
// One block runs at a time. Unlike `static`, this can follow `extern`.
#define __shared__ thread_local

extern stand_in::Index threadIdx, blockIdx, blockDim, gridDim;

struct alignas(16) uint4 {
    unsigned x, y, z, w;
};

struct alignas(16) float4 {
    float x, y, z, w;
};

template <class T> T &in_memory(unsigned long long address) {
    if (address % alignof(T)) stand_in::misuse("an access is misaligned");
    stand_in::require_on_device(reinterpret_cast<void *>(address), sizeof(T));
    return *reinterpret_cast<T *>(address);
}

template <class T> T __ldg(const T *address) { return in_memory<T>(reinterpret_cast<uintptr_t>(address)); }

// cp.async. A copy is made only when its thread waits for it, and until then its place holds junk.
void copy_later(void *to, unsigned long long from, int bytes);
void end_group();
template <int LEFT> void wait_for_groups() { stand_in::finish_copies(LEFT); }

template <class T> T __shfl_xor_sync(unsigned mask, T value, int distance) {
    return stand_in::bit_cast<T>(stand_in::exchange(mask, stand_in::bit_cast<uint64_t>(value), threadIdx.x % 32 ^ distance));
}

// Threads give way only where they wait, so this needs no lock.
template <class T> T atomicAdd(T *address, T value) {
    stand_in::require_on_device(address, sizeof(T));
    return std::exchange(*address, *address + value);
}

template <class T> T atomicMax(T *address, T value) {
    stand_in::require_on_device(address, sizeof(T));
    return std::exchange(*address, std::max(*address, value));
}

inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fsub_rn(float a, float b) { return a - b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __fsqrt_rn(float value) { return std::sqrt(value); }
inline unsigned __float_as_uint(float value) { return stand_in::bit_cast<unsigned>(value); }
inline void __syncthreads() { stand_in::wait_for_block(); }
inline float __uint_as_float(unsigned bits) { return stand_in::bit_cast<float>(bits); }
inline double __hiloint2double(int high, int low) {
    return stand_in::bit_cast<double>(uint64_t(unsigned(high)) << 32 | unsigned(low));
}
