// Runs a grid on the calling thread, a block at a time. A CUDA thread that waits for others gets a stack of its own.

#include <ucontext.h>

#include <csetjmp>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <memory>

#include "device.h"

stand_in::Index threadIdx, blockIdx, blockDim, gridDim;
// As much as a block can have on the GPUs of compute capability 8.6, which have least.
alignas(128) thread_local char shared_memory[99 << 10];

namespace stand_in {
namespace {

// It is started by ucontext, and from then on switched by longjmp, which needs no system call.
struct Fiber {
    jmp_buf place;
    char stack[128 << 10];
};

struct Copy {
    void *to;
    const void *from;
    int bytes;
    size_t group;
};

struct Copies {
    std::deque<Copy> waiting;
    size_t groups = 0;
};

// The threads that wait at a shuffle or a barrier, until the last one comes.
struct Meeting {
    std::vector<Fiber *> waiting;
    unsigned round = 0;
    uint64_t given[2][32];
};

jmp_buf scheduler;
const std::function<void()> *body;
Fiber *running;
std::deque<Fiber *> ready;
std::vector<Fiber *> idle;
unsigned started, finished;
Meeting warps[32], block;
size_t shared_bytes;
Copies copies[1024];

__attribute__((noinline)) void switch_to(jmp_buf to, jmp_buf from) {
    if (!_setjmp(from)) _longjmp(to, 1);
}

void run_threads() {
    for (;;) {
        switch_to(scheduler, running->place);
        while (started < blockDim.x) {
            threadIdx = {started++, 0, 0};
            (*body)();
            if (!copies[threadIdx.x].waiting.empty()) misuse("a thread ended with copies under way");
            finished++;
        }
        idle.push_back(running);
    }
}

__attribute__((noinline)) void add_fiber() {
    ucontext_t context;
    idle.push_back(running = new Fiber);
    getcontext(&context);
    context.uc_stack = {running->stack, 0, sizeof running->stack};
    makecontext(&context, run_threads, 0);
    if (!_setjmp(scheduler)) setcontext(&context);
}

Fiber *idle_fiber() {
    if (idle.empty()) add_fiber();
    Fiber *fiber = idle.back();
    idle.pop_back();
    return fiber;
}

void meet(Meeting &meeting, unsigned threads) {
    if (meeting.waiting.size() + 1 == threads) {
        ready.insert(ready.end(), meeting.waiting.begin(), meeting.waiting.end());
        meeting.waiting.clear();
        meeting.round++;
        return;
    }
    const Index own = threadIdx;
    meeting.waiting.push_back(running);
    switch_to(scheduler, running->place);
    threadIdx = own;
}

}  // namespace

std::vector<Kernel> &kernels() {
    static std::vector<Kernel> all;
    return all;
}

void misuse(const std::string &what) {
    std::fprintf(stderr, "stand-in driver: %s\n", what.c_str());
    std::_Exit(99);
}

void run_grid(unsigned blocks, unsigned threads, size_t shared, const std::function<void()> &thread) {
    body = &thread, shared_bytes = shared, gridDim = {blocks, 1, 1}, blockDim = {threads, 1, 1};
    // Backwards, since a kernel may not count on any order.
    for (unsigned index = blocks; index-- > 0;) {
        blockIdx = {index, 0, 0}, started = finished = 0;
        std::memset(shared_memory, 0xff, shared);
        while (finished < threads) {
            if (ready.empty() && started == threads) misuse("some threads wait for others that never come");
            if (ready.empty()) ready.push_back(idle_fiber());
            running = ready.front();
            ready.pop_front();
            switch_to(running->place, scheduler);
        }
    }
}

uint64_t exchange(unsigned mask, uint64_t bits, unsigned lane) {
    if (mask != 0xffffffff) misuse("only whole warps shuffle here");
    Meeting &warp = warps[threadIdx.x / 32];
    uint64_t *given = warp.given[warp.round % 2];
    given[threadIdx.x % 32] = bits;
    meet(warp, 32);
    return given[lane];
}

void wait_for_block() { meet(block, blockDim.x); }

void require_shared(const void *address, size_t len) {
    const size_t offset = reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(shared_memory);
    if (offset > shared_bytes || offset + len > shared_bytes) misuse("an access lies outside the shared memory");
}

void finish_copies(size_t left) {
    Copies &own = copies[threadIdx.x];
    for (; !own.waiting.empty() && own.waiting.front().group + left < own.groups; own.waiting.pop_front()) {
        const Copy &copy = own.waiting.front();
        std::memcpy(std::memset(copy.to, 0, 16), copy.from, copy.bytes);
    }
}

}  // namespace stand_in

void copy_later(void *to, unsigned long long from, int bytes) {
    using namespace stand_in;
    if (from % 16 || reinterpret_cast<uintptr_t>(to) % 16 || bytes < 0 || bytes > 16) misuse("a copy is misaligned");
    require_shared(to, 16), require_on_device(reinterpret_cast<void *>(from), std::max(bytes, 1));
    Copies &own = copies[threadIdx.x];
    own.waiting.push_back({std::memset(to, 0xff, 16), reinterpret_cast<void *>(from), bytes, own.groups});
}

void end_group() { stand_in::copies[threadIdx.x].groups++; }
