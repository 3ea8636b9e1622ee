/* A plugin that does nothing, until a test defines one of the ON_ macros as a statement. */
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "audit_plugin.h"

#ifndef ON_LOAD
#define ON_LOAD
#endif
#ifndef ON_ENTRY
#define ON_ENTRY
#endif
#ifndef ON_CHECK
#define ON_CHECK
#endif
#ifndef ON_THREAD
#define ON_THREAD
#endif
#ifndef ON_EXIT
#define ON_EXIT
#endif

#define TEXT(literal) ((AuditText)AUDIT_TEXT(literal))

int *volatile nowhere;
const AuditRun *run;

int recurse(void) {
    volatile char frame[1024] = {1};
    return frame[0] ? recurse() + frame[1] : 0;
}

int32_t ignore(void *user, const AuditChunk *chunk) { return user && chunk; }

__attribute__((constructor)) static void on_load(void) { ON_LOAD; }
__attribute__((destructor)) static void on_unload(void) { ON_EXIT; }

static void *on_thread(void *unused) {
    ON_THREAD;
    return unused;
}

static int32_t check(const AuditRun *given) {
    run = given;
    ON_CHECK;
    pthread_t thread;
    return pthread_create(&thread, NULL, on_thread, NULL) || pthread_join(thread, NULL);
}

const AuditPlugin *audit_plugin_entry(void) {
    static AuditOption option = {
        .size = sizeof option, .name = AUDIT_TEXT("limit"), .default_value = {.kind = AUDIT_VALUE_BOOL}};
    static const AuditOption *const options[] = {&option};
    static AuditRule rule = {.size = sizeof rule, .name = AUDIT_TEXT("rule"), .options = options, .option_count = 1};
    static const AuditRule *const rules[] = {&rule, &rule};
    static AuditPlugin plugin = {.size = sizeof plugin,
                                 .abi_major = AUDIT_ABI_MAJOR,
                                 .name = AUDIT_TEXT("faulty"),
                                 .rules = rules,
                                 .rule_count = 1,
                                 .check = check};
    ON_ENTRY;
    return &plugin;
}
