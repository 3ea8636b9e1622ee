use crate::option::AnyOption;
use crate::{Report, Run};

/// Why a plugin could not finish. The run exits 2 and shows it.
pub type Error = Box<dyn std::error::Error + Send + Sync>;

/// The result of a check.
pub type Result<T> = std::result::Result<T, Error>;

/// A named set of rules.
pub trait Plugin {
    /// The part of a rule's name before the `/`. A loaded plugin replaces a built-in of the same name.
    const NAME: &str;
    /// The plugin's own version.
    const VERSION: &str;
    /// One line for `audit plugins`.
    const SUMMARY: &str;
    /// Every rule that it can report.
    const RULES: &[Rule];

    /// Checks one checkpoint. An error or a panic fails the run and names the plugin.
    fn check(run: &Run, report: &mut Report) -> Result<()>;
}

/// A rule's name and documentation.
#[derive(Clone, Copy, Debug)]
pub struct Rule {
    pub(crate) name: &'static str,
    pub(crate) summary: &'static str,
    pub(crate) explanation: &'static str,
    pub(crate) symptom: bool,
    pub(crate) options: &'static [&'static dyn AnyOption],
}

impl Rule {
    /// A rule with its name after the `/`, one line for lists, and the text of `audit explain`.
    pub const fn new(name: &'static str, summary: &'static str, explanation: &'static str) -> Self {
        Self { name, summary, explanation, symptom: false, options: &[] }
    }

    /// Marks the rule as finding damage rather than its cause, so that reports list it after the causes, and do
    /// not advise resuming from a save on which it gives a warning or an error.
    pub const fn symptom(self) -> Self {
        Self { symptom: true, ..self }
    }

    /// Declares its [`RuleOption`](crate::RuleOption)s, as in `.options(&[&LIMIT, &STRICT])`.
    pub const fn options(self, options: &'static [&'static dyn AnyOption]) -> Self {
        Self { options, ..self }
    }
}

/// Exports a [`Plugin`] from a `cdylib`. Name the library `audit_plugin_*` for `--plugin-dir` to load it.
#[macro_export]
macro_rules! export_plugin {
    ($plugin:ty) => {
        /// The entry point that `audit` looks up.
        #[unsafe(no_mangle)]
        pub extern "C" fn audit_plugin_entry() -> *const ::std::ffi::c_void {
            static DESCRIPTOR: ::std::sync::OnceLock<$crate::__Descriptor> = ::std::sync::OnceLock::new();
            DESCRIPTOR.get_or_init($crate::__Descriptor::exported::<$plugin>).as_ptr().cast()
        }
    };
}
