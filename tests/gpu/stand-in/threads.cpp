// Runs a grid on the calling thread, a block at a time. A CUDA thread that waits for others gets a stack of its own.

#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <deque>
#include <memory>

#include "device.h"

stand_in::Index threadIdx, blockIdx, blockDim, gridDim;

namespace stand_in {
namespace {

struct Fiber {
    ucontext_t context;
    char stack[64 << 10];
};

// The threads that wait at a shuffle or a barrier, until the last one comes.
struct Meeting {
    std::vector<Fiber *> waiting;
    unsigned round = 0;
    uint64_t given[2][32];
};

ucontext_t scheduler;
const std::function<void()> *body;
Fiber *running;
std::deque<Fiber *> ready;
std::vector<Fiber *> idle;
unsigned started, finished;
Meeting warps[32], block;

void run_threads() {
    while (started < blockDim.x) {
        threadIdx = {started++, 0, 0};
        (*body)();
        finished++;
    }
    idle.push_back(running);
}

Fiber *new_fiber() {
    if (idle.empty()) idle.push_back(new Fiber);
    Fiber *fiber = idle.back();
    idle.pop_back();
    getcontext(&fiber->context);
    fiber->context.uc_stack = {fiber->stack, 0, sizeof fiber->stack};
    fiber->context.uc_link = &scheduler;
    makecontext(&fiber->context, run_threads, 0);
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
    swapcontext(&running->context, &scheduler);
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

void run_grid(unsigned blocks, unsigned threads, const std::function<void()> &thread) {
    body = &thread, gridDim = {blocks, 1, 1}, blockDim = {threads, 1, 1};
    // Backwards, since a kernel may not count on any order.
    for (unsigned index = blocks; index-- > 0;) {
        blockIdx = {index, 0, 0}, started = finished = 0;
        while (finished < threads) {
            if (ready.empty() && started == threads) misuse("some threads wait for others that never come");
            if (ready.empty()) ready.push_back(new_fiber());
            running = ready.front();
            ready.pop_front();
            swapcontext(&scheduler, &running->context);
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

}  // namespace stand_in
