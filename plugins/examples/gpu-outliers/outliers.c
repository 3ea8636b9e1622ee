/* Counts each weight's outliers with a kernel of its own, on chunks that audit puts on the GPU.
 *
 *     cc -shared -fPIC -I core/sdk/include plugins/examples/gpu-outliers/outliers.c -ldl -o libaudit_plugin_gpu_outliers.so
 *     audit MODEL --device cuda --plugin ./libaudit_plugin_gpu_outliers.so
 *
 * It finds the driver's functions at run time and carries its kernel as PTX. So it builds with no toolkit, and loads
 * on a machine with no driver.
 */
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

#include "audit_plugin.h"

/* A value is an outlier beyond this many times its tensor's root mean square. */
#define FACTOR 20
#define THREADS 256
#define MOST_BLOCKS 256

static const char PTX[] =
#include "count_ptx.h"
    ;

/* As cuda.h declares them. Each returns 0 for success. */
static struct {
    int (*cuModuleLoadData)(void **module, const void *image);
    int (*cuModuleUnload)(void *module);
    int (*cuModuleGetFunction)(void **function, void *module, const char *name);
    int (*cuMemAlloc_v2)(uint64_t *address, size_t bytes);
    int (*cuMemFree_v2)(uint64_t address);
    int (*cuMemsetD8Async)(uint64_t address, unsigned char value, size_t bytes, void *stream);
    int (*cuMemcpyDtoHAsync_v2)(void *to, uint64_t from, size_t bytes, void *stream);
    int (*cuStreamSynchronize)(void *stream);
    int (*cuLaunchKernel)(void *function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                          unsigned block_y, unsigned block_z, unsigned shared_bytes, void *stream, void **arguments,
                          void **extra);
} driver;

static int find_driver(void) {
    void *library = dlopen("libcuda.so.1", RTLD_NOW);
#define FIND(name) (*(void **)&driver.name = dlsym(library, #name))
    return library && FIND(cuModuleLoadData) && FIND(cuModuleUnload) && FIND(cuModuleGetFunction) &&
           FIND(cuMemAlloc_v2) && FIND(cuMemFree_v2) && FIND(cuMemsetD8Async) && FIND(cuMemcpyDtoHAsync_v2) &&
           FIND(cuStreamSynchronize) && FIND(cuLaunchKernel);
}

typedef struct Counter {
    void *kernel;
    uint64_t total; /* a device address */
    float limit;
    int error; /* the driver's first */
} Counter;

/* The chunk's copy may not be done yet. The kernel is queued behind it, and nothing here waits. */
static int32_t count_chunk(void *user, const AuditChunk *chunk) {
    Counter *counter = user;
    const void *values = chunk->data;
    uint64_t count = chunk->count, blocks = (count + THREADS - 1) / THREADS;
    void *arguments[] = {&values, &count, &counter->limit, &counter->total};
    counter->error = driver.cuLaunchKernel(counter->kernel, blocks < MOST_BLOCKS ? blocks : MOST_BLOCKS, 1, 1, THREADS,
                                           1, 1, 0, chunk->stream, arguments, NULL);
    return counter->error;
}

static void report(const AuditRun *run, size_t index, uint64_t outliers) {
    const AuditText name = run->tensors[index]->name;
    char message[512];
    snprintf(message, sizeof message, "%.*s has %llu values beyond %d times its root mean square",
             (int)(name.length < 400 ? name.length : 400), name.data, (unsigned long long)outliers, FACTOR);
    const AuditValue count = {.kind = AUDIT_VALUE_INT, .key = AUDIT_TEXT("outliers"), .integer = (int64_t)outliers};
    const AuditFinding finding = {
        .size = sizeof finding,
        .rule = AUDIT_TEXT("outliers"),
        .severity = AUDIT_SEVERITY_NOTE,
        .message = {message, strlen(message)},
        .fix = AUDIT_TEXT("leave this tensor out when quantizing, or quantize it in small blocks"),
        .file = AUDIT_NONE,
        .tensors = &index,
        .tensor_count = 1,
        .evidence = {.kind = AUDIT_VALUE_MAP, .items = &count, .item_count = 1},
    };
    run->report(run->context, &finding);
}

static int32_t check_tensor(const AuditRun *run, size_t index, Counter *counter) {
    const AuditTensor *tensor = run->tensors[index];
    const AuditStats *stats = tensor->stats;
    if (tensor->role != AUDIT_ROLE_WEIGHT || tensor->origin != AUDIT_ORIGIN_SUBJECT || !stats) return 0;
    /* The scan's extremes already say which tensors are worth a second read. */
    counter->limit = (float)(FACTOR * stats->rms);
    if (!(stats->max > counter->limit || stats->min < -counter->limit)) return 0;

    const AuditRead request = {
        .size = sizeof request,
        .tensor = index,
        .count = stats->finite + stats->nan + stats->pos_inf + stats->neg_inf,
        .encoding = AUDIT_ENCODING_FLOAT32,
        .memory = AUDIT_MEMORY_CUDA,
    };
    uint64_t outliers = 0;
    if ((counter->error = driver.cuMemsetD8Async(counter->total, 0, sizeof outliers, run->cuda_stream)) ||
        run->read(run->context, &request, count_chunk, counter) || counter->error ||
        (counter->error = driver.cuMemcpyDtoHAsync_v2(&outliers, counter->total, sizeof outliers, run->cuda_stream)) ||
        (counter->error = driver.cuStreamSynchronize(run->cuda_stream))) {
        return 1;
    }
    report(run, index, outliers);
    return 0;
}

static int32_t check(const AuditRun *run) {
    if (!run->cuda_stream) {
        run->skip(run->context, (AuditText){0}, (AuditText)AUDIT_TEXT("it runs only with --device cuda"));
        return 0;
    }
    if (!find_driver()) {
        run->fail(run->context, (AuditText)AUDIT_TEXT("the driver lacks a function that it needs"));
        return 1;
    }
    /* The host's context is current, so the module and the counter are made in it. */
    Counter counter = {0};
    void *module = NULL;
    int32_t failed = (counter.error = driver.cuModuleLoadData(&module, PTX)) ||
                     (counter.error = driver.cuModuleGetFunction(&counter.kernel, module, "count_beyond")) ||
                     (counter.error = driver.cuMemAlloc_v2(&counter.total, sizeof(uint64_t)));
    for (size_t index = 0; !failed && index < run->tensor_count; index++) failed = check_tensor(run, index, &counter);

    /* After a failure, work on the counter may still be queued. */
    if (driver.cuStreamSynchronize(run->cuda_stream) == 0) {
        if (counter.total) driver.cuMemFree_v2(counter.total);
        if (module) driver.cuModuleUnload(module);
    }
    if (counter.error) {
        char reason[64];
        snprintf(reason, sizeof reason, "the driver gave it error %d", counter.error);
        run->fail(run->context, (AuditText){reason, strlen(reason)});
    }
    return failed;
}

static const AuditRule OUTLIERS = {
    .size = sizeof OUTLIERS,
    .name = AUDIT_TEXT("outliers"),
    .summary = AUDIT_TEXT("A weight has values far larger than the rest"),
    .explanation = AUDIT_TEXT("Quantization scales a block by its largest value, so a few outliers leave the others "
                              "with few distinct levels."),
};
static const AuditRule *const RULES[] = {&OUTLIERS};

const AuditPlugin *audit_plugin_entry(void) {
    static const AuditPlugin PLUGIN = {
        .size = sizeof PLUGIN,
        .abi_major = AUDIT_ABI_MAJOR,
        .abi_minor = AUDIT_ABI_MINOR,
        .name = AUDIT_TEXT("gpu-outliers"),
        .version = AUDIT_TEXT("0.1.0"),
        .summary = AUDIT_TEXT("Counts outliers with a CUDA kernel"),
        .rules = RULES,
        .rule_count = 1,
        .check = check,
    };
    return &PLUGIN;
}
