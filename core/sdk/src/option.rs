use crate::Value;

/// A threshold or switch of a rule, which users set in `audit.toml`.
///
/// `T` is `f64`, `bool`, `&str` or `&[&str]`. List it with [`Rule::options`](crate::Rule::options), and read it with
/// [`Run::option`](crate::Run::option).
///
/// ```
/// # use ckpt_audit_sdk::{Rule, RuleOption};
/// const LIMIT: RuleOption<f64> = RuleOption::new("limit", "The largest bias that passes", 10.0);
/// const RULE: Rule = Rule::new("large-bias", "A bias is large", "It drowns the input.").options(&[&LIMIT]);
/// ```
#[derive(Clone, Copy, Debug)]
pub struct RuleOption<T> {
    pub(crate) name: &'static str,
    summary: &'static str,
    default: T,
}

impl<T: OptionType> RuleOption<T> {
    /// An option with its key in `audit.toml`, one line for `audit explain`, and its default.
    /// The key `severity` is taken.
    pub const fn new(name: &'static str, summary: &'static str, default: T) -> Self {
        Self { name, summary, default }
    }
}

// The two traits cannot be named outside this crate, which leaves room for more types.

/// `f64`, `bool`, `&str` or `&[&str]`.
pub trait OptionType: Copy + std::fmt::Debug + Sync {
    /// `f64`, `bool`, `String` or `Vec<String>`.
    type Owned;

    fn encode(self) -> Value;
    fn decode(value: &Value) -> Self::Owned;
}

/// A [`RuleOption`] of any type.
pub trait AnyOption: std::fmt::Debug + Sync {
    /// The name, the summary and the default.
    fn parts(&self) -> (&'static str, &'static str, Value);
}

impl<T: OptionType> AnyOption for RuleOption<T> {
    fn parts(&self) -> (&'static str, &'static str, Value) {
        (self.name, self.summary, self.default.encode())
    }
}

macro_rules! option_types {
    ($($type:ty => $owned:ty, $encode:expr, $decode:expr;)*) => {$(
        impl OptionType for $type {
            type Owned = $owned;

            fn encode(self) -> Value {
                $encode(self)
            }

            fn decode(value: &Value) -> $owned {
                $decode(value)
            }
        }
    )*};
}

option_types! {
    f64 => f64, Value::from, |value: &Value| value.as_f64().unwrap_or(f64::NAN);
    bool => bool, Value::from, |value: &Value| value.as_bool() == Some(true);
    &str => String, Value::from, Value::to_string;
    &[&str] => Vec<String>, |texts: &[&str]| texts.to_vec().into(),
        |value: &Value| value.items().iter().map(Value::to_string).collect();
}
