/* A plugin in C that uses each function of the host. MAJOR and RULE let a test build faulty ones. */
#include "audit_plugin.h"

#ifndef MAJOR
#define MAJOR AUDIT_ABI_MAJOR
#endif
#ifndef RULE
#define RULE "totals"
#endif

static int32_t add_chunk(void *user, const AuditChunk *chunk) {
    if ((uintptr_t)chunk->data % 64 != 0) return 1;
    for (uint64_t i = 0; i < chunk->count; i++) *(double *)user += ((const float *)chunk->data)[i];
    return 0;
}

static int32_t add_row(void *user, const AuditRow *row) {
    *(int64_t *)user += (int64_t)row->sequences[0]->input_id_count;
    return 0;
}

static int32_t check(const AuditRun *run) {
    AuditValue figures[2] = {{.kind = AUDIT_VALUE_FLOAT, .key = AUDIT_TEXT("sum")},
                             {.kind = AUDIT_VALUE_INT, .key = AUDIT_TEXT("tokens")}};
    size_t tensor = 0;
    if (run->tensor_count == 0) return 0;
    AuditRead request = {sizeof request, tensor, 1, run->tensors[0]->stats->finite - 1, AUDIT_ENCODING_FLOAT32,
                         AUDIT_MEMORY_HOST};
    if (run->read(run->context, &request, add_chunk, &figures[0].number)) return 1;
    if (run->rows(run->context, add_row, &figures[1].integer)) return 1;
    /* The size stops short of the last field, as that of a plugin built for an older header would. */
    AuditFinding finding = {.size = offsetof(AuditFinding, change),
                            .rule = AUDIT_TEXT(RULE),
                            .severity = AUDIT_SEVERITY_WARNING,
                            .message = AUDIT_TEXT("counted"),
                            .fix = AUDIT_TEXT("nothing"),
                            .file = AUDIT_NONE,
                            .tensors = &tensor,
                            .tensor_count = 1,
                            .evidence = {.kind = AUDIT_VALUE_MAP, .items = figures, .item_count = 2},
                            .change = {.kind = AUDIT_VALUE_MAP, .items = figures, .item_count = 2}};
    run->report(run->context, &finding);
    run->skip(run->context, (AuditText)AUDIT_TEXT("totals"), (AuditText)AUDIT_TEXT("just because"));
    return 0;
}

const AuditPlugin *audit_plugin_entry(void) {
    static const AuditRule rule = {sizeof rule, AUDIT_TEXT("totals"), AUDIT_TEXT("Counts"), AUDIT_TEXT("Counts."),
                                   0, NULL, 0};
    static const AuditRule *const rules[] = {&rule};
    static const AuditPlugin plugin = {
        sizeof plugin, MAJOR, 0, AUDIT_TEXT("probe"), AUDIT_TEXT("1"), AUDIT_TEXT("Counts"), rules, 1, check};
    return &plugin;
}
