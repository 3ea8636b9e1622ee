/* A plugin that fails unless every tensor's chunks on the device hold what its chunks on the host do. It compares
 * from inside a read of the same tensor, and then reports how many chunks that took. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "audit_plugin.h"

static int (*cuMemcpyDtoHAsync_v2)(void *to, uint64_t from, size_t bytes, void *stream);
static int (*cuStreamSynchronize)(void *stream);

typedef struct State {
    const AuditRun *run;
    AuditRead request;
    uint64_t next, chunks;
    char *copied, *compared;
    int is_wrong;
} State;

static int32_t stop_at_once(void *user, const AuditChunk *chunk) {
    State *state = user;
    state->is_wrong |= chunk->first != 0;
    return 1;
}

static int32_t compare(void *user, const AuditChunk *chunk) {
    State *state = user;
    state->is_wrong |= memcmp(state->compared, chunk->data, chunk->bytes) != 0;
    state->compared += chunk->bytes;
    return 0;
}

static int32_t on_device(void *user, const AuditChunk *chunk) {
    State *state = user;
    const AuditRun *run = state->run;
    state->is_wrong |= chunk->first != state->next || (uintptr_t)chunk->data % 64 || chunk->stream != run->cuda_stream;
    state->next += chunk->count, state->chunks++;

    /* This chunk must outlive another read on the device. */
    AuditRead inner = state->request;
    inner.first = 0;
    state->is_wrong |= run->read(run->context, &inner, stop_at_once, state);

    state->compared = state->copied = malloc(chunk->bytes);
    state->is_wrong |= cuMemcpyDtoHAsync_v2(state->copied, (uintptr_t)chunk->data, chunk->bytes, chunk->stream);
    state->is_wrong |= cuStreamSynchronize(chunk->stream);
    inner.first = chunk->first, inner.count = chunk->count, inner.memory = AUDIT_MEMORY_HOST;
    state->is_wrong |= run->read(run->context, &inner, compare, state);
    free(state->copied);
    return state->is_wrong;
}

static int32_t check(const AuditRun *run) {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    *(void **)&cuMemcpyDtoHAsync_v2 = dlsym(driver, "cuMemcpyDtoHAsync_v2");
    *(void **)&cuStreamSynchronize = dlsym(driver, "cuStreamSynchronize");
    State state = {.run = run};
    for (size_t index = 0; index < run->tensor_count; index++) {
        uint64_t count = 1;
        for (size_t dim = 0; dim < run->tensors[index]->rank; dim++) count *= run->tensors[index]->shape[dim];
        for (uint32_t encoding = AUDIT_ENCODING_STORED; encoding <= AUDIT_ENCODING_FLOAT32; encoding++) {
            state.next = count > 1;
            state.request = (AuditRead){sizeof(AuditRead), index, state.next, count - state.next, encoding, AUDIT_MEMORY_CUDA};
            if (run->read(run->context, &state.request, on_device, &state) || state.is_wrong || state.next != count) return 1;
        }
    }
    char said[64];
    snprintf(said, sizeof said, "%llu chunks agree", (unsigned long long)state.chunks);
    run->skip(run->context, (AuditText){0}, (AuditText){said, strlen(said)});
    return 0;
}

const AuditPlugin *audit_plugin_entry(void) {
    static const AuditPlugin PLUGIN = {
        .size = sizeof PLUGIN, .abi_major = AUDIT_ABI_MAJOR, .name = AUDIT_TEXT("chunks"), .check = check};
    return &PLUGIN;
}
