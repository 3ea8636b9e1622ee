//! ggml's types: plain numbers, or blocks of codes that each hold their own scale.

use ckpt_audit_sdk::Dtype::{self, *};

pub enum Type {
    Plain(Dtype),
    Blocks(Blocks),
}

pub struct Blocks {
    pub name: &'static str,
    pub values: u64,
    pub bytes: u64,
    /// Each scale's name and dtype, the byte of the block that it begins at, and how many follow each other there.
    pub scales: &'static [(&'static str, Dtype, u64, u64)],
}

impl Type {
    pub fn of(code: u32) -> Option<Self> {
        const FIRST: &[(&str, Dtype, u64, u64)] = &[("scale", F16, 0, 1)];
        const WITH_MIN: &[(&str, Dtype, u64, u64)] = &[("scale", F16, 0, 1), ("min", F16, 2, 1)];
        let blocks = |name, values, bytes, scales| Self::Blocks(Blocks { name, values, bytes, scales });
        Some(match code {
            0 => Self::Plain(F32),
            1 => Self::Plain(F16),
            2 => blocks("Q4_0", 32, 18, FIRST),
            3 => blocks("Q4_1", 32, 20, WITH_MIN),
            6 => blocks("Q5_0", 32, 22, FIRST),
            7 => blocks("Q5_1", 32, 24, WITH_MIN),
            8 => blocks("Q8_0", 32, 34, FIRST),
            10 => blocks("Q2_K", 256, 84, &[("scale", F16, 80, 1), ("min", F16, 82, 1)]),
            11 => blocks("Q3_K", 256, 110, &[("scale", F16, 108, 1)]),
            12 => blocks("Q4_K", 256, 144, WITH_MIN),
            13 => blocks("Q5_K", 256, 176, WITH_MIN),
            14 => blocks("Q6_K", 256, 210, &[("scale", F16, 208, 1)]),
            15 => blocks("Q8_K", 256, 292, &[("scale", F32, 0, 1)]),
            16 => blocks("IQ2_XXS", 256, 66, FIRST),
            17 => blocks("IQ2_XS", 256, 74, FIRST),
            18 => blocks("IQ3_XXS", 256, 98, FIRST),
            19 => blocks("IQ1_S", 256, 50, FIRST),
            20 => blocks("IQ4_NL", 32, 18, FIRST),
            21 => blocks("IQ3_S", 256, 110, FIRST),
            22 => blocks("IQ2_S", 256, 82, FIRST),
            23 => blocks("IQ4_XS", 256, 136, FIRST),
            24 => Self::Plain(I8),
            25 => Self::Plain(I16),
            26 => Self::Plain(I32),
            27 => Self::Plain(I64),
            28 => Self::Plain(F64),
            // Its scale is spread over four nibbles.
            29 => blocks("IQ1_M", 256, 56, &[]),
            30 => Self::Plain(BF16),
            34 => blocks("TQ1_0", 256, 54, &[("scale", F16, 52, 1)]),
            35 => blocks("TQ2_0", 256, 66, &[("scale", F16, 64, 1)]),
            39 => blocks("MXFP4", 32, 17, &[("scale", F8E8M0Fnu, 0, 1)]),
            40 => blocks("NVFP4", 64, 36, &[("scale", F8E4M3Fn, 0, 4)]),
            41 => blocks("Q1_0", 128, 18, FIRST),
            _ => return None,
        })
    }
}
