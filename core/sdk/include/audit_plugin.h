/* The plugin ABI of audit. A plugin is a shared library that exports audit_plugin_entry.
 *
 * Versions   The host loads any plugin of its own major version. A minor version only appends
 *            structs, fields and enum values: treat a value that you do not know as the enum's first.
 * Sizes      A struct that can grow begins with its size, and arrays of such structs are arrays of
 *            pointers. Set size to sizeof the struct; fields past it read as zero. Before reading a
 *            field newer than version 1.0, test it with AUDIT_HAS. AuditText and AuditValue never grow.
 * Memory     Nothing is freed across the boundary. What the host passes is borrowed until the call
 *            returns; what a plugin passes is copied. An empty array may be NULL. A library is never
 *            unloaded.
 * Threads    Call the host only during check, and from the thread that called it. Join your own
 *            threads before check returns.
 * Failure    A function returns 0 for success. Never unwind or longjmp into the host.
 */
#ifndef AUDIT_PLUGIN_H
#define AUDIT_PLUGIN_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define AUDIT_ABI_MAJOR 1
#define AUDIT_ABI_MINOR 1

/* Stands for "none" in a field that holds an index, a position or a token id. */
#define AUDIT_NONE (-1)
#define AUDIT_HAS(type, pointer, field) ((pointer)->size >= offsetof(type, field) + sizeof((pointer)->field))
#define AUDIT_TEXT(literal) {(literal), sizeof(literal) - 1}

/* UTF-8, not terminated. data may be NULL when length is 0. */
typedef struct AuditText {
    const char *data;
    size_t length;
} AuditText;

enum AuditValueKind {
    AUDIT_VALUE_NULL = 0,
    AUDIT_VALUE_BOOL = 1,   /* integer is 0 or 1 */
    AUDIT_VALUE_INT = 2,    /* integer */
    AUDIT_VALUE_FLOAT = 3,  /* number */
    AUDIT_VALUE_TEXT = 4,   /* text */
    AUDIT_VALUE_LIST = 5,   /* items */
    AUDIT_VALUE_MAP = 6,    /* items, each with its key */
    AUDIT_VALUE_TENSOR = 7, /* integer is an index into the tensor table */
};

typedef struct AuditValue {
    uint32_t kind;
    AuditText key;
    int64_t integer;
    double number;
    AuditText text;
    const struct AuditValue *items;
    size_t item_count;
} AuditValue;

enum AuditDtype {
    AUDIT_DTYPE_UNKNOWN = 0,
    AUDIT_DTYPE_BOOL = 1,
    AUDIT_DTYPE_UINT8 = 2,
    AUDIT_DTYPE_INT8 = 3,
    AUDIT_DTYPE_UINT16 = 4,
    AUDIT_DTYPE_INT16 = 5,
    AUDIT_DTYPE_UINT32 = 6,
    AUDIT_DTYPE_INT32 = 7,
    AUDIT_DTYPE_UINT64 = 8,
    AUDIT_DTYPE_INT64 = 9,
    AUDIT_DTYPE_FLOAT16 = 10,
    AUDIT_DTYPE_BFLOAT16 = 11,
    AUDIT_DTYPE_FLOAT32 = 12,
    AUDIT_DTYPE_FLOAT64 = 13,
    AUDIT_DTYPE_FLOAT8_E4M3FN = 14,
    AUDIT_DTYPE_FLOAT8_E5M2 = 15,
    AUDIT_DTYPE_FLOAT8_E4M3FNUZ = 16,
    AUDIT_DTYPE_FLOAT8_E5M2FNUZ = 17,
    AUDIT_DTYPE_FLOAT8_E8M0FNU = 18,
    AUDIT_DTYPE_FLOAT4_E2M1FN_X2 = 19,
    AUDIT_DTYPE_COMPLEX32 = 20,
    AUDIT_DTYPE_COMPLEX64 = 21,
    AUDIT_DTYPE_COMPLEX128 = 22,
    AUDIT_DTYPE_QINT8 = 23,
    AUDIT_DTYPE_QUINT8 = 24,
    AUDIT_DTYPE_QINT32 = 25,
    AUDIT_DTYPE_QUINT4X2 = 26,
    AUDIT_DTYPE_QUINT2X4 = 27,
    AUDIT_DTYPE_BITS8 = 28,
    AUDIT_DTYPE_BITS16 = 29,
};

enum AuditRole {
    AUDIT_ROLE_OTHER = 0,
    AUDIT_ROLE_WEIGHT = 1,
    AUDIT_ROLE_BUFFER = 2,
    AUDIT_ROLE_GRADIENT = 3,
    AUDIT_ROLE_FIRST_MOMENT = 4,
    AUDIT_ROLE_SECOND_MOMENT = 5,
    AUDIT_ROLE_MASTER_COPY = 6,
    AUDIT_ROLE_QUANTIZATION_SCALE = 7,
    AUDIT_ROLE_PACKED_BITS = 8,
};

enum AuditOrigin {
    AUDIT_ORIGIN_SUBJECT = 0, /* the checkpoint under audit */
    AUDIT_ORIGIN_BASE = 1,    /* an adapter's base model */
};

/* min to rms are over the finite values, and NaN when there are none. Complex values count by magnitude. */
typedef struct AuditStats {
    size_t size;
    uint64_t finite, nan, pos_inf, neg_inf, zeros;
    double min, max, mean, rms;

    /* Since 1.1. 1 if it is known that no 32 zero bytes follow each other where it is stored. */
    uint32_t has_no_blank_run;
} AuditStats;

/* A piece of a tensor that is split over several files. */
typedef struct AuditPart {
    size_t size;
    size_t file;  /* index into the file table */
    int64_t rank; /* of the process that saved it */
    uint64_t non_finite;
} AuditPart;

typedef struct AuditTensor {
    size_t size;
    size_t file;    /* index into the file table */
    AuditText name; /* nested keys joined with "/" */
    uint32_t dtype, role, origin;
    const uint64_t *shape;
    size_t rank;
    const AuditStats *stats; /* NULL if unreadable, or packed bits under a float dtype */
    int64_t position;        /* optimizer state: its parameter's position in the optimizer */
    int64_t parameter;       /* optimizer state and gradients: the parameter's index, where certain */
    const AuditPart *const *parts; /* those that could be read; none for a tensor that is stored whole */
    size_t part_count;

    /* Since 1.1. Empty if it is the last key of name. Else that key without what wrappers such as torch.compile, DDP and
     * PEFT add; or, for optimizer state whose parameter is joined from several tensors, that parameter's name. */
    AuditText parameter_name;
} AuditTensor;

/* Every kind but UNKNOWN, PICKLE_GLOBAL and REPLICAS_DIFFER is a read failure: the run exits 2 unless a finding
 * reports it. */
enum AuditObserved {
    AUDIT_OBSERVED_UNKNOWN = 0,
    AUDIT_OBSERVED_TRUNCATED = 1, /* amount: the least number of bytes missing, or 0 */
    AUDIT_OBSERVED_MALFORMED = 2,
    AUDIT_OBSERVED_NOT_A_CHECKPOINT = 3, /* subject: what it is instead */
    AUDIT_OBSERVED_BAD_CHECKSUM = 4,     /* subject: the zip entry */
    AUDIT_OBSERVED_MISSING_SHARD = 5,    /* subject: the absent file; amount: its tensors, or 0 */
    AUDIT_OBSERVED_PICKLE_GLOBAL = 6,    /* subject: module.name; amount: calls; detail: one call */
    AUDIT_OBSERVED_UNREADABLE = 7,       /* a limit, a missing feature or an I/O error */
    AUDIT_OBSERVED_REPLICAS_DIFFER = 8,  /* since 1.1. subject: what ranks hold copies of; amount: values that differ */
};

typedef struct AuditObservation {
    size_t size;
    size_t id; /* unique within the run */
    uint32_t kind;
    AuditText subject, detail;
    uint64_t amount;
    const size_t *tensors;
    size_t tensor_count;
} AuditObservation;

typedef struct AuditFile {
    size_t size;
    AuditText path, format;
    uint64_t bytes;
    uint32_t origin;
    uint32_t has_checksums; /* 1 if it holds checksums of its contents, which were verified */
    AuditValue metadata;
    const AuditObservation *const *observations;
    size_t observation_count;
} AuditFile;

enum AuditSource {
    AUDIT_SOURCE_DEFAULT = 0,   /* a guess: what a plain PyTorch loop does */
    AUDIT_SOURCE_FRAMEWORK = 1, /* the recognised framework's default */
    AUDIT_SOURCE_CHECKPOINT = 2,
    AUDIT_SOURCE_CONFIG = 3,
    AUDIT_SOURCE_COMMAND_LINE = 4,
};

typedef struct AuditSetting {
    size_t size;
    AuditText key; /* as --set spells it */
    AuditValue value;
    uint32_t source;
    AuditText place, spelling; /* "train.sh:4", "--torch_dtype" */
} AuditSetting;

typedef struct AuditData {
    size_t size;
    AuditText path;
    int64_t bos, pad;
    const int64_t *eos;
    size_t eos_count;

    /* Since 1.1 */
    const int64_t *stops; /* at which generation stops: generation_config.json's end tokens, or else config.json's */
    size_t stop_count;
    const int64_t *special; /* the tokenizer's added tokens, in rising order */
    size_t special_count;
    int64_t unknown; /* the token for whatever the vocabulary lacks */
} AuditData;

enum AuditSide {
    AUDIT_SIDE_SINGLE = 0,
    AUDIT_SIDE_CHOSEN = 1,
    AUDIT_SIDE_REJECTED = 2,
};

/* Tokens before truncation and before the labels' shift. A faulty row's three counts may differ. */
typedef struct AuditSequence {
    size_t size;
    uint32_t side;
    const int64_t *input_ids;
    size_t input_id_count;
    const int64_t *labels; /* as given, or the ids with -100 where a mask says so */
    size_t label_count;
    const int64_t *attention_mask; /* NULL if the row has none */
    size_t attention_mask_count;

    /* Since 1.1. Where the first answer starts, in a row that is too long and has its prompt supervised too; the count
     * of ids, for a prompt that the model has yet to answer; else AUDIT_NONE. */
    int64_t answer;
} AuditSequence;

typedef struct AuditRow {
    size_t size;
    uint64_t number; /* the line, from 1 */
    const AuditSequence *const *sequences;
    size_t sequence_count; /* 0 when the columns fit no known layout */
    AuditValue fields;     /* every column; those that hold tokens are null */
} AuditRow;

enum AuditEncoding {
    AUDIT_ENCODING_STORED = 0, /* the tensor's dtype, little-endian */
    AUDIT_ENCODING_FLOAT32 = 1,
};

enum AuditMemory {
    AUDIT_MEMORY_HOST = 0,
    AUDIT_MEMORY_CUDA = 1, /* fails unless the run is on a CUDA device */
};

/* Elements first to first + count of a tensor, in row-major order. */
typedef struct AuditRead {
    size_t size;
    size_t tensor;
    uint64_t first, count;
    uint32_t encoding, memory;
} AuditRead;

/* On the device, a chunk's copy is queued on the stream and may not be done. data is valid for work that is queued
 * on that stream before visit returns, and read returns once that work has finished. */
typedef struct AuditChunk {
    size_t size;
    uint64_t first, count;
    const void *data; /* aligned to 64 bytes; a device address under AUDIT_MEMORY_CUDA */
    uint64_t bytes;
    void *stream; /* under AUDIT_MEMORY_CUDA, the run's cuda_stream */
} AuditChunk;

enum AuditSeverity {
    AUDIT_SEVERITY_NOTE = 0,
    AUDIT_SEVERITY_WARNING = 1,
    AUDIT_SEVERITY_ERROR = 2,
};

typedef struct AuditFinding {
    size_t size;
    AuditText rule; /* one of the plugin's rules, without the plugin's name */
    uint32_t severity;
    AuditText message, fix;
    int64_t file; /* AUDIT_NONE: the first tensor's file */
    const size_t *tensors;
    size_t tensor_count;
    const size_t *observations; /* ids of those that it reports */
    size_t observation_count;
    AuditValue evidence, change; /* maps, or null */
} AuditFinding;

enum AuditLoading {
    AUDIT_LOADING_OPTIONAL = 0, /* nothing was saved for it, and nothing is known to be wrong with that */
    AUDIT_LOADING_SAVED = 1,
    AUDIT_LOADING_TIED = 2,
    AUDIT_LOADING_MISSING = 3,     /* it stays random */
    AUDIT_LOADING_OTHER_COUNT = 4, /* it is joined from tensors, such as experts', that are too few or too many */
    AUDIT_LOADING_OTHER_SHAPE = 5,
};

typedef struct AuditParameter {
    size_t size;
    AuditText name;        /* in the loaded model */
    const uint64_t *shape; /* by the config; 0 for a size that is not known */
    size_t rank;
    const size_t *tensors; /* that it is loaded from */
    size_t tensor_count;
    int64_t tied_to; /* index among the model's parameters */
    uint32_t loading;
    AuditText detail; /* for another count or shape: what the config gives, and what was found */
} AuditParameter;

enum AuditFit {
    AUDIT_FIT_UNKNOWN = 0, /* there is no model to tell by */
    AUDIT_FIT_FITS = 1,
    AUDIT_FIT_NO_PLACE = 2,
    AUDIT_FIT_WRAPPED = 3,    /* detail: the part of the name that is in the way */
    AUDIT_FIT_UNPREFIXED = 4, /* detail: the prefix that the name lacks */
    AUDIT_FIT_LEFT_OUT = 5,   /* detail: the setting that leaves its place out */
};

/* A tensor that loading would pass over. */
typedef struct AuditStray {
    size_t size;
    size_t tensor;
    uint32_t fit;
    AuditText detail;
} AuditStray;

/* What from_pretrained would make of a config.json and the weights beside it. */
typedef struct AuditModel {
    size_t size;
    uint32_t origin;
    size_t config;        /* index into the file table */
    AuditText class_name; /* empty if not known: the parameters are then those that the weights' structure calls for */
    const AuditParameter *const *parameters; /* under a known class, in the order of their registration */
    size_t parameter_count;
    const AuditStray *const *strays;
    size_t stray_count;
} AuditModel;

/* One adapted module. Its update is B * A * alpha / divisor. */
typedef struct AuditLora {
    size_t size;
    AuditText name;
    int64_t a, b, weight; /* indices into the tensor table */
    uint32_t is_embedding;
    int64_t rank; /* as configured */
    AuditText rank_place;
    uint32_t has_alpha;
    double alpha;
    AuditText alpha_place;
    double divisor; /* the rank, or its root under rsLoRA; 0 if not known */
    uint32_t fit;
    AuditText detail;
} AuditLora;

typedef struct AuditAdapter {
    size_t size;
    int64_t config;                  /* adapter_config.json, in the file table */
    const AuditLora *const *modules; /* those with a saved matrix */
    size_t module_count;
    const AuditLora *const *unsaved; /* those that the targets name, and that have none */
    size_t unsaved_count;
    const AuditLora *planned;        /* NULL, or the rank and scale of an adapter with no saved matrix */
    const AuditStray *const *strays; /* other tensors that PEFT would pass over */
    size_t stray_count;
    const AuditParameter *const *missing; /* what its task or modules_to_save need, and nothing supplies */
    size_t missing_count;
} AuditAdapter;

typedef struct AuditTrainable {
    size_t size;
    int64_t weight; /* AUDIT_NONE if it is no one tensor for certain, or an adapter that is only planned */
    const size_t *moments;
    size_t moment_count;
    uint32_t dtype;   /* that it trains in */
    AuditText set_by; /* the key of the setting that decided the dtype; empty if it is as stored */
} AuditTrainable;

/* Which parameters the model has, and which of them train. */
typedef struct AuditPlan {
    size_t size;
    const AuditModel *const *models;
    size_t model_count;
    const AuditAdapter *adapter; /* never NULL; empty if there is none */
    const AuditTrainable *const *trainables;
    size_t trainable_count;
    uint32_t trains_adapter; /* 1 if an adapter trains, on a frozen model */
    uint32_t master_dtype;   /* of the copies that the optimizer updates; AUDIT_DTYPE_UNKNOWN if it keeps none */
} AuditPlan;

/* One logged figure. A long log is thinned out, but for its end and what is not finite. */
typedef struct AuditSeries {
    size_t size;
    AuditText name;        /* "loss", "eval_loss", "grad_norm", "learning_rate", "epoch", or the logger's own */
    const uint64_t *steps; /* rising; epochs, in a log that counts no steps */
    const double *values;
    size_t count;
} AuditSeries;

/* How the weight matrices changed between two saves, judged on a sample of each. */
typedef struct AuditMove {
    size_t size;
    AuditText from;  /* the earlier save's path */
    uint64_t steps;  /* or epochs, between the two */
    double distance; /* a matrix's change over its norm in the run's first save: the median of those that changed */
} AuditMove;

/* What the run did on its way to this save. */
typedef struct AuditHistory {
    size_t size;
    AuditText log;                    /* its path; empty if there is none */
    const AuditSeries *const *series; /* of the whole log, which may go on past this save */
    size_t series_count;
    int64_t step;                  /* where this save stands among the log's steps */
    uint32_t is_last;              /* 1 if no later save of the run is being checked */
    const AuditMove *const *moves; /* one for each pair of successive saves, up to this one */
    size_t move_count;
    const size_t *unmoved; /* the weights that are as they were in the run's first save */
    size_t unmoved_count;
    const AuditText *lost; /* the names of the weights that the save lost_since had, and this one lacks */
    size_t lost_count;
    AuditText lost_since;
} AuditHistory;

/* The model that the adapter is said to have been merged into. Each tensor's parameter is the base's of the same name.
 * They have no file and no finding can name them; read takes the first as tensor_count of the run, and so on. */
typedef struct AuditMerged {
    size_t size;
    AuditText path;
    const AuditTensor *const *tensors;
    size_t tensor_count;
} AuditMerged;

/* One checkpoint. Pass context to each function. */
typedef struct AuditRun {
    size_t size;
    uint32_t abi_major, abi_minor;
    void *context;
    const AuditFile *const *files;
    size_t file_count;
    const AuditTensor *const *tensors;
    size_t tensor_count;
    const AuditSetting *const *settings;
    size_t setting_count;
    uint32_t training;     /* 1 if there is optimizer state or any training setting */
    const AuditData *data; /* NULL without --data */
    void *cuda_stream;     /* NULL on the CPU; else a CUstream, whose primary context is current during check */

    /* The value in effect, of its default's kind; a number is always a FLOAT. Never NULL, and valid during check. */
    const AuditValue *(*option)(void *context, AuditText rule, AuditText name);

    /* These two stop, and succeed, when visit returns other than 0. If they fail, the host reports why.
     * visit may call read. */
    int32_t (*read)(void *context, const AuditRead *request, int32_t (*visit)(void *user, const AuditChunk *chunk),
                    void *user);
    int32_t (*rows)(void *context, int32_t (*visit)(void *user, const AuditRow *row), void *user);

    void (*report)(void *context, const AuditFinding *finding);
    /* Says that a rule applies and could not be checked, which the report shows. An empty rule stands for the whole
     * plugin. */
    void (*skip)(void *context, AuditText rule, AuditText reason);
    /* Likewise, that it had nothing to look at. This is shown only to a user who requires the rule. */
    void (*inapplicable)(void *context, AuditText rule, AuditText reason);
    /* Says why check is about to return a failure. */
    void (*fail)(void *context, AuditText reason);

    /* Since 1.1 */
    /* Settings that only running a config would give; value is the text as written. Skip a rule that needs one. */
    const AuditSetting *const *unresolved;
    size_t unresolved_count;
    const AuditPlan *plan;
    const AuditHistory *history; /* never NULL */
    const AuditMerged *merged;   /* NULL but under audit MERGED ADAPTER --base BASE */
} AuditRun;

/* A threshold or switch that users set in audit.toml. The name "severity" is taken. */
typedef struct AuditOption {
    size_t size;
    AuditText name, summary;
    AuditValue default_value; /* a number, a boolean, a text or a list of texts; it gives the option its type */
} AuditOption;

typedef struct AuditRule {
    size_t size;
    AuditText name, summary, explanation;
    uint32_t symptom; /* 1 if it finds damage rather than its cause: it is listed later, and marks a save as bad */
    const AuditOption *const *options;
    size_t option_count;
} AuditRule;

/* size, abi_major and abi_minor keep their places in every major version. */
typedef struct AuditPlugin {
    size_t size;
    uint32_t abi_major, abi_minor;
    AuditText name, version, summary;
    const AuditRule *const *rules;
    size_t rule_count;
    int32_t (*check)(const AuditRun *run); /* called once for each checkpoint */
} AuditPlugin;

/* Returns a description that lives as long as the process. */
#ifdef _WIN32
__declspec(dllexport)
#else
__attribute__((visibility("default")))
#endif
const AuditPlugin *audit_plugin_entry(void);

#ifdef __cplusplus
}
#endif
#endif
