/* An example in C: a rule with an option, which reads the recipe and the training data and suggests a setting.
 *
 *   cc -shared -fPIC -I core/sdk/include plugins/examples/long-rows/long_rows.c -o libaudit_plugin_long_rows.so
 */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "audit_plugin.h"

#define RULE "cut-off"

typedef struct Lengths {
    uint64_t max_length, rows, cut, longest;
} Lengths;

static AuditText text(const char *string) { return (AuditText){string, strlen(string)}; }

/* The value of a setting, or NULL. Text from the host is not terminated. */
static const AuditValue *setting(const AuditRun *run, const char *key) {
    for (size_t i = 0; i < run->setting_count; i++) {
        AuditText name = run->settings[i]->key;
        if (name.length == strlen(key) && memcmp(name.data, key, name.length) == 0) return &run->settings[i]->value;
    }
    return NULL;
}

static int32_t measure(void *user, const AuditRow *row) {
    Lengths *lengths = user;
    uint64_t length = 0;
    for (size_t i = 0; i < row->sequence_count; i++) {
        if (row->sequences[i]->input_id_count > length) length = row->sequences[i]->input_id_count;
    }
    lengths->rows += row->sequence_count > 0;
    lengths->cut += length > lengths->max_length;
    if (length > lengths->longest) lengths->longest = length;
    return 0;
}

static int32_t check(const AuditRun *run) {
    const AuditValue *max_length = setting(run, "max_length");
    if (!max_length || max_length->kind != AUDIT_VALUE_INT) {
        run->inapplicable(run->context, text(RULE), text("no max_length is set"));
        return 0;
    }
    if (!run->data) {
        run->skip(run->context, text(RULE), text("no --data"));
        return 0;
    }
    Lengths lengths = {.max_length = (uint64_t)max_length->integer};
    if (run->rows(run->context, measure, &lengths) != 0) return 1;
    if (lengths.rows == 0) {
        run->skip(run->context, text(RULE), text("no row has tokens"));
        return 0;
    }
    double share = (double)lengths.cut / (double)lengths.rows;
    if (share <= run->option(run->context, text(RULE), text("share"))->number) return 0;

    /* The host copies a finding, so all of it may live on the stack. */
    char message[128];
    snprintf(message, sizeof message, "%" PRIu64 " of %" PRIu64 " rows are longer than max_length = %" PRIu64,
             lengths.cut, lengths.rows, lengths.max_length);
    AuditValue evidence = {.key = text("share"), .kind = AUDIT_VALUE_FLOAT, .number = share};
    AuditValue change = {.key = text("max_length"), .kind = AUDIT_VALUE_INT, .integer = (int64_t)lengths.longest};
    AuditFinding finding = {
        .size = sizeof finding,
        .rule = text(RULE),
        .severity = AUDIT_SEVERITY_WARNING,
        .message = text(message),
        .fix = text("make room for the longest row"),
        .file = AUDIT_NONE,
        .evidence = {.kind = AUDIT_VALUE_MAP, .items = &evidence, .item_count = 1},
        .change = {.kind = AUDIT_VALUE_MAP, .items = &change, .item_count = 1},
    };
    run->report(run->context, &finding);
    return 0;
}

const AuditPlugin *audit_plugin_entry(void) {
    static const AuditOption share = {
        .size = sizeof share,
        .name = AUDIT_TEXT("share"),
        .summary = AUDIT_TEXT("The largest fraction of rows that may be cut"),
        .default_value = {.kind = AUDIT_VALUE_FLOAT, .number = 0.1},
    };
    static const AuditOption *const options[] = {&share};
    static const AuditRule rule = {
        .size = sizeof rule,
        .name = AUDIT_TEXT(RULE),
        .summary = AUDIT_TEXT("Many rows are longer than max_length"),
        .explanation = AUDIT_TEXT("Truncation drops the end of a row, where the answer usually is.\n\n"
                                  "It is a warning when more than `share` of the rows are cut.\n\n"
                                  "Raise max_length, or leave the long rows out."),
        .options = options,
        .option_count = 1,
    };
    static const AuditRule *const rules[] = {&rule};
    static const AuditPlugin plugin = {
        .size = sizeof plugin,
        .abi_major = AUDIT_ABI_MAJOR,
        .abi_minor = AUDIT_ABI_MINOR,
        .name = AUDIT_TEXT("long-rows"),
        .version = AUDIT_TEXT("0.1.0"),
        .summary = AUDIT_TEXT("Checks the lengths of the training data"),
        .rules = rules,
        .rule_count = 1,
        .check = check,
    };
    return &plugin;
}
