/// Declares an enum whose variants have a fixed number in the C ABI and a fixed name in reports.
/// The first variant stands in for numbers that a newer host knows and this SDK does not.
macro_rules! coded_enum {
    ($(#[$meta:meta])* $enum:ident {
        $(#[$first_meta:meta])* $first:ident = $first_code:literal $first_name:literal,
        $($(#[$variant_meta:meta])* $variant:ident = $code:literal $name:literal,)*
    }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[cfg_attr(feature = "host", derive(serde::Serialize, serde::Deserialize))]
        #[non_exhaustive]
        pub enum $enum {
            $(#[$first_meta])* #[cfg_attr(feature = "host", serde(rename = $first_name))] #[default] $first = $first_code,
            $($(#[$variant_meta])* #[cfg_attr(feature = "host", serde(rename = $name))] $variant = $code,)*
        }

        impl $enum {
            /// Every variant.
            pub const ALL: &[Self] = &[Self::$first, $(Self::$variant,)*];

            /// The name that reports use.
            pub const fn name(self) -> &'static str {
                match self {
                    Self::$first => $first_name,
                    $(Self::$variant => $name,)*
                }
            }

            #[allow(dead_code, reason = "only the host decodes some of them")]
            pub(crate) const fn from_code(code: u32) -> Self {
                match code {
                    $($code => Self::$variant,)*
                    _ => Self::$first,
                }
            }
        }

        impl std::fmt::Display for $enum {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(self.name())
            }
        }
    };
}
