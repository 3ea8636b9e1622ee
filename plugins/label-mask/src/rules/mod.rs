//! One file a rule: its documentation, what it gathers from each row, and its verdict.

use ckpt_audit_sdk::{Report, Result, Row, Rule};

use crate::kept::Kept;
use crate::setup::Setup;

pub trait Check {
    fn visit(&mut self, setup: &Setup, row: &Row, kept: &Kept);
    /// Reports on the file, which has `rows` rows.
    fn conclude(&self, setup: &Setup, rows: u64, report: &mut Report) -> Result<()>;
}

macro_rules! register {
    ($($module:ident::$check:ident,)*) => {
        pub const ALL: &[Rule] = &[$($module::RULE),*];

        pub fn checks() -> Vec<Box<dyn Check>> {
            vec![$(Box::<$module::$check>::default()),*]
        }
    };
}

mod bad_fields;
mod bad_span;
mod double_bos;
mod empty_attention;
mod eos_never_supervised;
mod misaligned;
mod no_supervised_tokens;
mod one_class;
mod out_of_range;
mod padding_supervised;
mod untrained_token;

register! {
    bad_fields::BadFields,
    bad_span::BadSpan,
    out_of_range::OutOfRange,
    misaligned::Misaligned,
    empty_attention::EmptyAttention,
    no_supervised_tokens::NoSupervisedTokens,
    one_class::OneClass,
    padding_supervised::PaddingSupervised,
    eos_never_supervised::EosNeverSupervised,
    double_bos::DoubleBos,
    untrained_token::UntrainedToken,
}
