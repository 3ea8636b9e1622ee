use std::fmt;

/// A node of a metadata tree, a setting's value or a finding's evidence.
#[derive(Clone, Debug, Default, PartialEq)]
#[cfg_attr(feature = "host", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub enum Value {
    /// `None` or `null`, and whatever has no other form here, such as raw bytes.
    #[default]
    Null,
    /// A boolean.
    Bool(bool),
    /// An integer.
    Int(i64),
    /// A float, which may be NaN or infinite.
    Float(f64),
    /// A string.
    Text(String),
    /// A list, tuple or set.
    List(Vec<Value>),
    /// A dict in its stored order, or an object's attributes with its class under `__class__`.
    Map(Vec<(String, Value)>),
    /// An index into [`Run::tensors`](crate::Run::tensors).
    Tensor(usize),
}

impl Value {
    /// A map of these entries.
    pub fn map<K: Into<String>>(entries: impl IntoIterator<Item = (K, Value)>) -> Self {
        Self::Map(entries.into_iter().map(|(key, value)| (key.into(), value)).collect())
    }

    /// The value under `key`, or `Null` when there is none, so that look-ups chain.
    #[inline]
    pub fn get(&self, key: &str) -> &Value {
        self.entries().iter().rfind(|(name, _)| name == key).map_or(&Value::Null, |(_, value)| value)
    }

    /// Whether this is a map with `key`, even one whose value is `Null`.
    #[inline]
    pub fn has(&self, key: &str) -> bool {
        self.entries().iter().any(|(name, _)| name == key)
    }

    /// A map's entries; empty for anything else.
    pub fn entries(&self) -> &[(String, Value)] {
        if let Self::Map(entries) = self { entries } else { &[] }
    }

    /// A list's items; empty for anything else.
    pub fn items(&self) -> &[Value] {
        if let Self::List(items) = self { items } else { &[] }
    }

    /// Whether this is `Null`.
    pub fn is_null(&self) -> bool {
        matches!(self, Self::Null)
    }

    /// The boolean, if this is one.
    pub fn as_bool(&self) -> Option<bool> {
        if let Self::Bool(value) = self { Some(*value) } else { None }
    }

    /// The integer, if this is one.
    pub fn as_i64(&self) -> Option<i64> {
        if let Self::Int(value) = self { Some(*value) } else { None }
    }

    /// The integer, if this is one that is not negative.
    pub fn as_u64(&self) -> Option<u64> {
        self.as_i64()?.try_into().ok()
    }

    /// The number, if this is an integer or a float.
    pub fn as_f64(&self) -> Option<f64> {
        match self {
            Self::Int(value) => Some(*value as f64),
            Self::Float(value) => Some(*value),
            _ => None,
        }
    }

    /// The string, if this is one.
    pub fn as_str(&self) -> Option<&str> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }

    /// Calls `visit` on this value and all below it, parents first, with each one's `/`-joined path.
    pub fn walk<'a>(&'a self, visit: &mut impl FnMut(&str, &'a Value)) {
        self.walk_from(&mut String::new(), visit);
    }

    fn walk_from<'a>(&'a self, path: &mut String, visit: &mut impl FnMut(&str, &'a Value)) {
        visit(path, self);
        let length = path.len();
        let mut descend = |key: &str, child: &'a Value| {
            if length > 0 {
                path.push('/');
            }
            path.push_str(key);
            child.walk_from(path, visit);
            path.truncate(length);
        };
        self.entries().iter().for_each(|(key, child)| descend(key, child));
        self.items().iter().enumerate().for_each(|(index, child)| descend(&index.to_string(), child));
    }
}

/// Prints the value as `--set` would take it.
impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Null => f.write_str("none"),
            Self::Bool(value) => write!(f, "{value}"),
            Self::Int(value) => write!(f, "{value}"),
            Self::Float(value) if *value != 0.0 && !(1e-3..1e12).contains(&value.abs()) => write!(f, "{value:e}"),
            Self::Float(value) => write!(f, "{value}"),
            Self::Text(text) => f.write_str(text),
            Self::List(items) => f.write_str(&items.iter().map(Self::to_string).collect::<Vec<_>>().join(",")),
            Self::Map(entries) => {
                let entries: Vec<_> = entries.iter().map(|(key, value)| format!("{key}: {value}")).collect();
                write!(f, "{{{}}}", entries.join(", "))
            }
            Self::Tensor(index) => write!(f, "tensor #{index}"),
        }
    }
}

macro_rules! value_from {
    ($($type:ty => |$it:ident| $value:expr,)*) => {$(
        impl From<$type> for Value {
            fn from($it: $type) -> Self {
                $value
            }
        }
    )*};
}

value_from! {
    bool => |it| Self::Bool(it),
    i32 => |it| Self::Int(it.into()),
    u32 => |it| Self::Int(it.into()),
    i64 => |it| Self::Int(it),
    u64 => |it| i64::try_from(it).map_or(Self::Float(it as f64), Self::Int),
    usize => |it| Self::from(it as u64),
    f32 => |it| Self::Float(it.into()),
    f64 => |it| Self::Float(it),
    &str => |it| Self::Text(it.to_owned()),
    String => |it| Self::Text(it),
}

impl<T: Into<Value>> From<Vec<T>> for Value {
    fn from(items: Vec<T>) -> Self {
        Self::List(items.into_iter().map(Into::into).collect())
    }
}

impl<T: Into<Value>> From<Option<T>> for Value {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::Null, Into::into)
    }
}
