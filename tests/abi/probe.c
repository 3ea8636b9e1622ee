/* A plugin that uses each function of ABI 1.0, and reports what it saw. It must build with the 1.0 header for ever. */
#include "audit_plugin.h"

#define TEXT(literal) ((AuditText)AUDIT_TEXT(literal))
#define INT(name, value) {.kind = AUDIT_VALUE_INT, .key = AUDIT_TEXT(name), .integer = (int64_t)(value)}
#define FLOAT(name, value) {.kind = AUDIT_VALUE_FLOAT, .key = AUDIT_TEXT(name), .number = (value)}
#define WORD(name, value) {.kind = AUDIT_VALUE_TEXT, .key = AUDIT_TEXT(name), .text = (value)}

static int32_t add_floats(void *user, const AuditChunk *chunk) {
    if ((uintptr_t)chunk->data % 64 != 0) return 1;
    for (uint64_t i = 0; i < chunk->count; i++) *(double *)user += ((const float *)chunk->data)[i];
    return 0;
}

static int32_t add_bytes(void *user, const AuditChunk *chunk) {
    *(uint64_t *)user += chunk->bytes;
    return 0;
}

static int32_t add_row(void *user, const AuditRow *row) {
    *(uint64_t *)user += row->sequences[0]->input_id_count;
    return 0;
}

static int32_t check(const AuditRun *run) {
    if (run->tensor_count == 0) return 0;
    if (!AUDIT_HAS(AuditRun, run, fail)) return 1;
#ifdef FUTURE
    if (AUDIT_HAS(AuditRun, run, future) || AUDIT_HAS(AuditTensor, run->tensors[0], future)) return 1;
#endif
    size_t last = run->tensor_count - 1;
    const AuditTensor *tensor = run->tensors[last];
    double sum = 0;
    uint64_t bytes = 0, tokens = 0;
    AuditRead request = {.size = sizeof request, .tensor = last, .first = 1, .count = tensor->stats->finite - 1};
    if (run->read(run->context, &request, add_bytes, &bytes)) return 1;
    request.encoding = AUDIT_ENCODING_FLOAT32;
    if (run->read(run->context, &request, add_floats, &sum)) return 1;
    if (run->rows(run->context, add_row, &tokens)) return 1;

    AuditValue seen[] = {
        FLOAT("sum", sum),
        INT("bytes", bytes),
        INT("tokens", tokens),
        WORD("name", tensor->name),
        INT("bfloat16", tensor->dtype == AUDIT_DTYPE_BFLOAT16),
        INT("columns", tensor->shape[tensor->rank - 1]),
        FLOAT("max", tensor->stats->max),
        WORD("format", run->files[tensor->file]->format),
        WORD("data", run->data->path),
        FLOAT("limit", run->option(run->context, TEXT("totals"), TEXT("limit"))->number),
    };
    size_t count = sizeof seen / sizeof *seen;
    /* The size stops short of the last field, as that of a plugin built for an older header would. */
    AuditFinding finding = {.size = offsetof(AuditFinding, change),
                            .rule = AUDIT_TEXT("totals"),
                            .severity = AUDIT_SEVERITY_WARNING,
                            .message = AUDIT_TEXT("counted"),
                            .fix = AUDIT_TEXT("nothing"),
                            .file = AUDIT_NONE,
                            .tensors = &last,
                            .tensor_count = 1,
                            .evidence = {.kind = AUDIT_VALUE_MAP, .items = seen, .item_count = count},
                            .change = {.kind = AUDIT_VALUE_MAP, .items = seen, .item_count = count}};
    run->report(run->context, &finding);
    run->skip(run->context, TEXT("totals"), TEXT("said aloud"));
    run->inapplicable(run->context, TEXT("idle"), TEXT("said quietly"));
    return 0;
}

const AuditPlugin *audit_plugin_entry(void) {
    static const AuditOption limit = {.size = sizeof limit, .name = AUDIT_TEXT("limit"), .default_value = INT("", 7)};
    static const AuditOption *const options[] = {&limit};
    static const AuditRule totals = {
        .size = sizeof totals, .name = AUDIT_TEXT("totals"), .options = options, .option_count = 1};
    static const AuditRule idle = {.size = sizeof idle, .name = AUDIT_TEXT("idle")};
    static const AuditRule *const rules[] = {&totals, &idle};
    static const AuditPlugin plugin = {.size = sizeof plugin,
                                       .abi_major = AUDIT_ABI_MAJOR,
                                       .abi_minor = AUDIT_ABI_MINOR,
                                       .name = AUDIT_TEXT("probe"),
                                       .rules = rules,
                                       .rule_count = 2,
                                       .check = check};
    return &plugin;
}
