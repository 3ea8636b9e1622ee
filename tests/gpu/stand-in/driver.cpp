// A libcuda.so.1 that needs no GPU. It tests the host's code and the kernels' source, and neither PTX, races nor speed.
//
// It is as strict as the driver's documentation allows. Queued work runs only when it is waited for, so a missing
// wait gives wrong results. New memory holds junk. A copy or load outside its allocation ends the process.
//
//   STAND_IN_DEVICES, _VERSION, _CAPABILITY, _MEMORY   what the machine has
//   STAND_IN_POOLS=0                                   has no stream-ordered allocator
//   STAND_IN_BREAK=KERNEL                              leaves out the first block of each of its launches
//   STAND_IN_FAIL="FUNCTION N CODE"                    fails the Nth call of a function, or of `any`
//   STAND_IN_COUNTS=FILE                               is given, at exit, a JSON object of counts

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <fstream>
#include <map>
#include <mutex>
#include <sstream>

#include "device.h"

using stand_in::misuse;
typedef unsigned long long Address;

namespace {

enum Status {
    OK = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_INITIALIZED = 3, NO_DEVICE = 100, INVALID_DEVICE = 101,
    INVALID_CONTEXT = 201, INVALID_PTX = 218, NOT_FOUND = 500, ILLEGAL_ADDRESS = 700,
};

long setting(const char *name, long otherwise) {
    const char *value = std::getenv(name);
    return value ? std::atol(value) : otherwise;
}

struct Stream {
    std::deque<std::function<void()>> queue;
    size_t done = 0;

    size_t queued() const { return done + queue.size(); }
    void run_to(size_t count) {
        while (done < count) {
            // Taken off first, as it may wait for another stream, which may in turn wait for this one's past.
            const std::function<void()> work = std::move(queue.front());
            queue.pop_front(), done++, work();
        }
    }
};

struct Event {
    Stream *stream = nullptr;
    size_t place = 0;
    std::chrono::steady_clock::time_point time;
};

struct Allocations {
    std::map<Address, size_t> sizes;
    size_t total = 0;
    // The allocations that were last asked about, since a kernel asks for each value.
    mutable std::pair<Address, size_t> recent[8] = {};
    mutable unsigned turn = 0;

    Address add(size_t size) {
        void *memory = nullptr;
        if (posix_memalign(&memory, 256, size)) misuse("the host is out of memory");
        // Pages that are never touched take no memory, which lets a test place values gigabytes apart.
        sizes[Address(std::memset(memory, 0xcd, std::min<size_t>(size, 64 << 20)))] = size, total += size;
        return Address(memory);
    }
    Status remove(Address address) {
        const auto found = sizes.find(address);
        if (found == sizes.end()) misuse("it freed what it had not allocated");
        total -= found->second, sizes.erase(found), std::free(reinterpret_cast<void *>(address));
        std::fill_n(recent, 8, std::pair<Address, size_t>());
        return OK;
    }
    bool holds(Address address, size_t len) const {
        for (const auto &[start, size] : recent) {
            if (address >= start && address + len <= start + size) return true;
        }
        const auto after = sizes.upper_bound(address);
        if (after == sizes.begin()) return false;
        const auto &[start, size] = recent[turn++ % 8] = *std::prev(after);
        return address + len <= start + size;
    }
};

// Never destroyed, as other threads may still call in while the process exits.
struct Driver {
    std::mutex lock;
    bool is_initialised = false;
    // A kernel's fault stays with the context.
    int lasting_error = OK;
    Allocations device, pinned;
    // Of `device`, the bytes that a stream is still to free.
    size_t freeing = 0;
    std::deque<Stream> streams{1};
    std::map<std::string, size_t> counts;
    const size_t memory = setting("STAND_IN_MEMORY", 16l << 30);
} &driver = *new Driver;

char contexts[16];
thread_local char *current;

void keep_most(const char *name, size_t value) { driver.counts[name] = std::max(driver.counts[name], value); }

__attribute__((destructor)) void write_counts() {
    const char *path = std::getenv("STAND_IN_COUNTS");
    if (!path || driver.counts.empty()) return;
    std::ofstream file(path);
    for (const auto &[name, count] : driver.counts) file << (file.tellp() > 0 ? ',' : '{') << '"' << name << "\":" << count;
    file << '}';
}

int begin_call(const std::string &name, bool needs_context) {
    std::string failing;
    size_t nth = 0;
    int code = OK;
    if (const char *fail = std::getenv("STAND_IN_FAIL")) std::istringstream(fail) >> failing >> nth >> code;
    const size_t own = ++driver.counts[name], any = ++driver.counts["any"];
    if ((failing == name && own == nth) || (failing == "any" && any == nth)) {
        return code >= ILLEGAL_ADDRESS ? driver.lasting_error = code : code;
    }
    if (!driver.is_initialised && name != "cuInit") return NOT_INITIALIZED;
    return !needs_context ? OK : current ? driver.lasting_error : INVALID_CONTEXT;
}

// The handles 0, 1 and 2 name default streams.
Stream &stream_of(Stream *handle) { return Address(handle) <= 2 ? driver.streams[0] : *handle; }

void run_everything() {
    for (Stream &stream : driver.streams) stream.run_to(stream.queued());
}

void copy(Address to, Address from, size_t len) {
    std::memcpy(reinterpret_cast<void *>(to), reinterpret_cast<void *>(from), len);
}

void on_device(Address address, size_t len) {
    if (len && !driver.device.holds(address, len)) misuse("an access lies outside any device allocation");
}

Status allocate(Address *address, size_t size) {
    if (size == 0) return INVALID_VALUE;
    const size_t used = driver.device.total - driver.freeing + size;
    if (used > driver.memory) return OUT_OF_MEMORY;
    return *address = driver.device.add(size), keep_most("most device bytes", used), OK;
}

// The sizes of a kernel's parameters, as its PTX declares them.
std::vector<size_t> parameter_sizes(const std::string &ptx, size_t entry) {
    std::vector<size_t> sizes;
    const size_t end = ptx.find(')', entry);
    for (size_t at = entry; (at = ptx.find(".param .", at + 1)) < end;) {
        const bool is_struct = ptx.compare(at + 8, 5, "align") == 0;
        sizes.push_back(is_struct ? std::atoi(&ptx[ptx.find('[', at) + 1]) : std::atoi(&ptx[at + 9]) / 8);
    }
    return sizes;
}

}  // namespace

void stand_in::require_on_device(const void *address, size_t len) { on_device(Address(address), len); }

#define BEGIN(needs_context)                       \
    std::lock_guard<std::mutex> held(driver.lock); \
    if (int status = begin_call(__func__, needs_context)) return status
#define CALL BEGIN(false)
#define CALL_IN_CONTEXT BEGIN(true)

extern "C" {

int cuGetErrorString(int, const char **words) { return *words = "the stand-in was told to fail", OK; }
int cuGetErrorName(int, const char **name) { return *name = "CUDA_ERROR", OK; }

int cuInit(unsigned) {
    CALL;
    driver.is_initialised = setting("STAND_IN_DEVICES", 1) > 0;
    return driver.is_initialised ? OK : NO_DEVICE;
}
int cuDriverGetVersion(int *version) { CALL; return *version = setting("STAND_IN_VERSION", 13000), OK; }
int cuDeviceGetCount(int *count) { CALL; return *count = setting("STAND_IN_DEVICES", 1), OK; }
int cuDeviceGet(int *device, int ordinal) {
    CALL;
    return *device = ordinal, ordinal < setting("STAND_IN_DEVICES", 1) ? OK : INVALID_DEVICE;
}
int cuDeviceGetName(char *name, int len, int) { CALL; return std::snprintf(name, len, "stand-in"), OK; }
int cuDeviceGetAttribute(int *value, int attribute, int) {
    CALL;
    enum { MAJOR = 75, MINOR = 76, HAS_MEMORY_POOLS = 115 };
    const int capability = setting("STAND_IN_CAPABILITY", 90);
    *value = attribute == MAJOR ? capability / 10 : attribute == MINOR ? capability % 10 : setting("STAND_IN_POOLS", 1);
    return attribute == MAJOR || attribute == MINOR || attribute == HAS_MEMORY_POOLS ? OK : INVALID_VALUE;
}

int cuDevicePrimaryCtxRetain(char **context, int device) {
    CALL;
    keep_most("device", device);
    return *context = &contexts[device], OK;
}
int cuDevicePrimaryCtxRelease_v2(int) { CALL; return OK; }
int cuCtxGetCurrent(char **context) { CALL; return *context = current, OK; }
int cuCtxSetCurrent(char *context) { CALL; return current = context, OK; }
int cuCtxSynchronize() { CALL_IN_CONTEXT; return run_everything(), OK; }

int cuMemGetInfo_v2(size_t *free, size_t *total) {
    CALL_IN_CONTEXT;
    return *free = driver.memory - driver.device.total + driver.freeing, *total = driver.memory, OK;
}
int cuMemAlloc_v2(Address *address, size_t size) { CALL_IN_CONTEXT; return allocate(address, size); }
int cuDeviceGetMemPool(void **pool, int) { CALL; return *pool = &driver, OK; }
int cuMemPoolSetAttribute(void *, int, void *) { CALL; return OK; }
int cuMemAllocAsync(Address *address, size_t size, Stream *) { CALL_IN_CONTEXT; return allocate(address, size); }
int cuMemFreeAsync(Address address, Stream *stream) {
    CALL_IN_CONTEXT;
    const size_t size = driver.device.sizes.at(address);
    driver.freeing += size;
    return stream_of(stream).queue.push_back([=] { driver.freeing -= size, driver.device.remove(address); }), OK;
}
int cuMemFree_v2(Address address) { CALL_IN_CONTEXT; return driver.device.remove(address); }
int cuMemHostAlloc(Address *address, size_t size, unsigned) {
    CALL_IN_CONTEXT;
    return *address = driver.pinned.add(size), OK;
}
int cuMemFreeHost(Address address) { CALL_IN_CONTEXT; return driver.pinned.remove(address); }

int cuStreamCreate(Stream **stream, unsigned) { CALL_IN_CONTEXT; return *stream = &driver.streams.emplace_back(), OK; }
int cuStreamDestroy_v2(Stream *) { CALL_IN_CONTEXT; return OK; }
int cuStreamSynchronize(Stream *stream) {
    CALL_IN_CONTEXT;
    return stream_of(stream).run_to(stream_of(stream).queued()), OK;
}

int cuStreamWaitEvent(Stream *stream, Event *event, unsigned) {
    CALL_IN_CONTEXT;
    if (event->stream) stream_of(stream).queue.push_back([recorded = *event] { recorded.stream->run_to(recorded.place); });
    return OK;
}

int cuEventCreate(Event **event, unsigned) { CALL_IN_CONTEXT; return *event = new Event, OK; }
int cuEventDestroy_v2(Event *) { CALL_IN_CONTEXT; return OK; }
int cuEventRecord(Event *event, Stream *stream) {
    CALL_IN_CONTEXT;
    event->stream = &stream_of(stream);
    event->stream->queue.push_back([event] { event->time = std::chrono::steady_clock::now(); });
    return event->place = event->stream->queued(), OK;
}
int cuEventSynchronize(Event *event) {
    CALL_IN_CONTEXT;
    if (event->stream) event->stream->run_to(event->place);
    return OK;
}
int cuEventElapsedTime(float *milliseconds, Event *start, Event *end) {
    CALL_IN_CONTEXT;
    return *milliseconds = std::chrono::duration<float, std::milli>(end->time - start->time).count(), OK;
}

int cuMemcpyHtoDAsync_v2(Address to, Address from, size_t len, Stream *stream) {
    CALL_IN_CONTEXT;
    driver.counts["bytes uploaded"] += len;
    if (!driver.pinned.holds(from, len)) {
        driver.counts["uploads of pageable memory"]++;
        const std::string staged(reinterpret_cast<char *>(from), len);
        return stream_of(stream).queue.push_back([=] { on_device(to, len), copy(to, Address(staged.data()), len); }), OK;
    }
    static size_t under_way;
    keep_most("most uploads under way", ++under_way);
    stream_of(stream).queue.push_back([=] {
        if (!driver.pinned.holds(from, len)) misuse("pinned memory was freed while it was being copied");
        on_device(to, len), copy(to, from, len), under_way--;
    });
    return OK;
}
int cuMemcpyDtoHAsync_v2(Address to, Address from, size_t len, Stream *stream) {
    CALL_IN_CONTEXT;
    stream_of(stream).queue.push_back([=] { on_device(from, len), copy(to, from, len); });
    // A copy to pageable memory returns only when it is done.
    if (!driver.pinned.holds(to, len)) stream_of(stream).run_to(stream_of(stream).queued());
    return OK;
}
int cuMemcpyDtoDAsync_v2(Address to, Address from, size_t len, Stream *stream) {
    CALL_IN_CONTEXT;
    return stream_of(stream).queue.push_back([=] { on_device(to, len), on_device(from, len), copy(to, from, len); }), OK;
}
int cuMemsetD8Async(Address to, unsigned char byte, size_t len, Stream *stream) {
    CALL_IN_CONTEXT;
    stream_of(stream).queue.push_back([=] { on_device(to, len), std::memset(reinterpret_cast<void *>(to), byte, len); });
    return OK;
}

int cuModuleLoadData(std::string **module, const char *ptx) {
    CALL_IN_CONTEXT;
    *module = new std::string(ptx);
    const size_t target = (*module)->find("\n.target sm_");
    return target == std::string::npos || std::atoi(ptx + target + 12) > setting("STAND_IN_CAPABILITY", 90) ? INVALID_PTX : OK;
}
int cuModuleUnload(std::string *module) { CALL_IN_CONTEXT; return delete module, OK; }
int cuModuleGetFunction(stand_in::Kernel **function, std::string *module, const char *name) {
    CALL_IN_CONTEXT;
    const size_t entry = module->find(".entry " + std::string(name) + "(");
    for (stand_in::Kernel &kernel : stand_in::kernels()) {
        if (entry == std::string::npos || kernel.name != name) continue;
        if (parameter_sizes(*module, entry) != kernel.parameter_sizes) misuse("the PTX of " + kernel.name + " is stale");
        return *function = &kernel, OK;
    }
    return NOT_FOUND;
}
int cuFuncSetAttribute(stand_in::Kernel *kernel, int attribute, int value) {
    CALL_IN_CONTEXT;
    enum { MOST_DYNAMIC_SHARED = 8 };
    return attribute == MOST_DYNAMIC_SHARED && value <= 99 << 10 ? (kernel->most_shared = value, OK) : INVALID_VALUE;
}
int cuLaunchKernel(stand_in::Kernel *kernel, unsigned blocks, unsigned blocks_y, unsigned blocks_z, unsigned threads,
                   unsigned threads_y, unsigned threads_z, unsigned shared, Stream *stream, void **arguments, void **) {
    CALL_IN_CONTEXT;
    if (blocks_y * blocks_z * threads_y * threads_z != 1) misuse("only grids of one dimension run here");
    if (blocks == 0 || threads == 0 || threads > kernel->most_threads || shared > kernel->most_shared) return INVALID_VALUE;
    driver.counts["kernel " + kernel->name]++;
    std::function<void()> thread = kernel->bind(arguments);
    const char *broken = std::getenv("STAND_IN_BREAK");
    if (broken && kernel->name == broken) thread = [thread] { if (blockIdx.x > 0) thread(); };
    stream_of(stream).queue.push_back([=] { stand_in::run_grid(blocks, threads, shared, thread); });
    return OK;
}

}  // extern "C"
