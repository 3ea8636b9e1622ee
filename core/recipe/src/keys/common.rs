//! The names that no one framework owns.

use super::name::{NOTHING, Name, OTHERWISE, name};

/// The values of a switch that gives a setting one value when it is on.
macro_rules! when_on {
    ($value:literal) => {
        &[("true", $value), ("false", $crate::keys::NOTHING)]
    };
}
pub(crate) use when_on;

/// Words for a way of training, as values and as parts of programs' names. The first that fits counts.
pub(crate) const LOSSES: &[(&str, &str)] = &[
    ("onlinedpo", "online-dpo"),
    ("dpo", "dpo"),
    ("kto", "kto"),
    ("ipo", "ipo"),
    ("orpo", "orpo"),
    ("simpo", "simpo"),
    ("cpo", "cpo"),
    ("grpo gdpo gspo dapo", "grpo"),
    ("rloo", "rloo"),
    ("ppo", "ppo"),
    ("gkd trainkd knowledgedistillation distillationconfig distillationtrainer", "distillation"),
    ("trainrm rewardconfig rewardtrainer rewardmodeling", "reward"),
];

pub(super) const NAMES: &[Name] = &[
    name("dtype", "torch_dtype model_dtype"),
    name("dtype", "dtype").vague(),
    name("dtype", "float16").meaning(when_on!("float16")),
    name("dtype", "bfloat16").meaning(when_on!("bfloat16")),
    name("dtype", "precision").meaning(&[("16-true", "float16"), ("bf16-true", "bfloat16")]),
    name("@fp16", "fp16"),
    name("@bf16", "bf16"),
    name("@fp16", "mixed_precision precision param_dtype")
        .meaning(&[("fp16 16 16-mixed", "true"), ("false 32 32-true fp32", NOTHING)]),
    name("@bf16", "mixed_precision precision param_dtype").meaning(&[("bf16 bf16-mixed", "true")]),
    name("trainable_dtype", "trainable_dtype"),
    name("autocast", "autocast").vague(),
    name("loss_scale", "loss_scale").vague(),
    name("master_weights", "master_weights"),
    name("master_dtype", "master_dtype"),
    name("@fsdp", "fsdp").meaning(&[("false", "false"), (OTHERWISE, "true")]),
    name("@fsdp", "distributed_type").meaning(&[("fsdp", "true")]),
    name("quantize", "quantize").vague(),
    name("quantize", "load_in_8bit").meaning(when_on!("int8")),
    name("quantize", "load_in_4bit").meaning(when_on!("nf4")),
    name("quantize", "quantization_bit quant_bits bits").meaning(&[("8", "int8"), ("4", "nf4")]),
    name("@fp4", "bnb_4bit_quant_type quantization_type quant_type").meaning(&[("fp4", "true"), ("nf4", "false")]),
    name("optimizer", "optim optimizer optimizer_type"),
    name("optimizer", "opt").vague(),
    name("@compensated", "bf16_stochastic_round stochastic_rounding use_kahan_summation kahan_sum"),
    name("fused", "fused").vague(),
    name("amsgrad", "amsgrad"),
    name("nesterov", "nesterov"),
    name("lr", "learning_rate lr max_lr peak_lr"),
    name("eps", "adam_epsilon adam_eps opt_eps"),
    name("eps", "eps epsilon").vague(),
    name("betas", "adam_betas opt_betas"),
    name("betas", "betas").vague(),
    name("@beta1", "adam_beta1"),
    name("@beta1", "beta1").vague(),
    name("@beta2", "adam_beta2"),
    name("@beta2", "beta2").vague(),
    name("weight_decay", "weight_decay adam_weight_decay"),
    name("weight_decay", "l2").vague(),
    name("momentum", "momentum").vague(),
    name("max_grad_norm", "max_grad_norm gradient_clipping gradient_clip_val clip_grad_norm clip_grad grad_clip"),
    name("max_grad_norm", "max_norm").vague(),
    name("loss", "loss").vague(),
    name("loss", "stage rl rlhf_type").meaning(LOSSES).plain_only("dpo kto sft pt").vague(),
    name("loss", "stage rlhf_type").meaning(&[("rm", "reward"), ("sft pt", NOTHING)]).vague(),
    name("@paired_kto", "loss_type pref_loss").meaning(&[("kto_pair", "true")]),
    name("label_smoothing", "label_smoothing_factor"),
    name("beta", "beta").vague(),
    name("attention", "attention").vague(),
    name("attention", "attn_implementation attn_impl flash_attn flash_attention sdp_attention").meaning(&[
        ("eager disabled", "eager"),
        ("false", NOTHING),
        (OTHERWISE, "sdpa"),
    ]),
    name("batch_size", "per_device_train_batch_size per_gpu_train_batch_size micro_batch_size"),
    name("batch_size", "batch_size").vague(),
    name("grad_accum", "gradient_accumulation_steps grad_accum accumulate_grad_batches accum_iter"),
    name("max_length", "max_seq_length max_seq_len model_max_length"),
    name("max_length", "max_length max_len").vague(),
    name("long_rows", "long_rows"),
    name("long_rows", "truncation_side").meaning(&[("left", "keep-end"), ("right", "keep-start")]),
    name("order", "order").vague(),
    name("loss_reduction", "loss_reduction"),
    name("drop_empty", "drop_empty"),
    name("supervise", "supervise"),
    name("supervise", "train_on_inputs train_on_input train_on_prompt").meaning(when_on!("all")),
];
