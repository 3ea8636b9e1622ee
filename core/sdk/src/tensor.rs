coded_enum! {
    /// An element type, named as PyTorch names it.
    #[allow(missing_docs)]
    Dtype {
        Unknown = 0 "unknown",
        Bool = 1 "bool",
        U8 = 2 "uint8",
        I8 = 3 "int8",
        U16 = 4 "uint16",
        I16 = 5 "int16",
        U32 = 6 "uint32",
        I32 = 7 "int32",
        U64 = 8 "uint64",
        I64 = 9 "int64",
        F16 = 10 "float16",
        BF16 = 11 "bfloat16",
        F32 = 12 "float32",
        F64 = 13 "float64",
        F8E4M3Fn = 14 "float8_e4m3fn",
        F8E5M2 = 15 "float8_e5m2",
        F8E4M3Fnuz = 16 "float8_e4m3fnuz",
        F8E5M2Fnuz = 17 "float8_e5m2fnuz",
        F8E8M0Fnu = 18 "float8_e8m0fnu",
        F4E2M1FnX2 = 19 "float4_e2m1fn_x2",
        Complex32 = 20 "complex32",
        Complex64 = 21 "complex64",
        Complex128 = 22 "complex128",
        QInt8 = 23 "qint8",
        QUInt8 = 24 "quint8",
        QInt32 = 25 "qint32",
        QUInt4x2 = 26 "quint4x2",
        QUInt2x4 = 27 "quint2x4",
        Bits8 = 28 "bits8",
        Bits16 = 29 "bits16",
    }
}

impl Dtype {
    /// Reads any common spelling: `float16`, `fp16`, `half`, `torch.float16`.
    pub fn parse(text: &str) -> Option<Self> {
        let text = text.trim().to_ascii_lowercase();
        Some(match text.strip_prefix("torch.").unwrap_or(&text) {
            "fp16" | "f16" | "half" => Self::F16,
            "bf16" => Self::BF16,
            "fp32" | "f32" | "float" => Self::F32,
            "fp64" | "f64" | "double" => Self::F64,
            "long" => Self::I64,
            name => return Self::ALL[1..].iter().copied().find(|dtype| dtype.name() == name),
        })
    }

    /// Bytes per element.
    pub const fn size(self) -> usize {
        match self {
            Self::U16 | Self::I16 | Self::F16 | Self::BF16 | Self::Bits16 => 2,
            Self::U32 | Self::I32 | Self::F32 | Self::Complex32 | Self::QInt32 => 4,
            Self::U64 | Self::I64 | Self::F64 | Self::Complex64 => 8,
            Self::Complex128 => 16,
            _ => 1,
        }
    }

    /// Whether this is a real floating-point type, of any width.
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::BF16 | Self::F32 | Self::F64 | Self::F4E2M1FnX2) || self.is_float8()
    }

    /// Whether this is one of the 8-bit floating-point types.
    pub const fn is_float8(self) -> bool {
        matches!(self, Self::F8E4M3Fn | Self::F8E5M2 | Self::F8E4M3Fnuz | Self::F8E5M2Fnuz | Self::F8E8M0Fnu)
    }

    /// Whether this is float16 or bfloat16.
    pub const fn is_half(self) -> bool {
        matches!(self, Self::F16 | Self::BF16)
    }

    /// The distance from a value to the next one that this type holds. Any type but the two halves counts as float32.
    pub fn gap_at(self, value: f32) -> f64 {
        let (fraction_bits, least_exponent) = match self {
            Self::BF16 => (7.0, -126.0),
            Self::F16 => (10.0, -14.0),
            _ => (23.0, -126.0),
        };
        (f64::from(value.abs()).log2().floor().max(least_exponent) - fraction_bits).exp2()
    }

    /// Whether this is a complex type.
    pub const fn is_complex(self) -> bool {
        matches!(self, Self::Complex32 | Self::Complex64 | Self::Complex128)
    }
}

coded_enum! {
    /// What a tensor is for, whatever format it came from.
    Role {
        /// Counters, random state, metrics, and optimizer state that is no moment.
        Other = 0 "other",
        /// A model parameter.
        Weight = 1 "weight",
        /// Model state that the optimizer does not train: running statistics, masks, position ids.
        Buffer = 2 "buffer",
        /// A saved gradient.
        Gradient = 3 "gradient",
        /// Adam's `exp_avg`, SGD's momentum and the like.
        FirstMoment = 4 "first-moment",
        /// Adam's `exp_avg_sq`, and other running means of squares.
        SecondMoment = 5 "second-moment",
        /// The optimizer's high-precision copy of a weight.
        MasterCopy = 6 "master-copy",
        /// A scale or code book of a quantized tensor.
        QuantizationScale = 7 "quantization-scale",
        /// Quantized codes, which mean nothing when read as their dtype.
        PackedBits = 8 "packed-bits",
    }
}

coded_enum! {
    /// Which model a file or tensor belongs to.
    Origin {
        /// The checkpoint under audit.
        Subject = 0 "subject",
        /// The base model of an adapter.
        Base = 1 "base",
    }
}

/// What one pass over a tensor found. Complex values count by their magnitude.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[cfg_attr(feature = "host", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Stats {
    /// How many elements are finite. When none is, `min` to `rms` are NaN.
    pub finite: u64,
    /// How many are NaN.
    pub nan: u64,
    /// How many are positive infinity.
    pub pos_inf: u64,
    /// How many are negative infinity.
    pub neg_inf: u64,
    /// How many are zero, of either sign.
    pub zeros: u64,
    /// The least finite value.
    pub min: f64,
    /// The greatest finite value.
    pub max: f64,
    /// The mean of the finite values.
    pub mean: f64,
    /// The root mean square of the finite values.
    pub rms: f64,
    /// Whether it is known that no 32 zero bytes follow each other where it is stored.
    pub has_no_blank_run: bool,
}

impl Stats {
    /// How many elements are infinite, of either sign.
    pub fn inf(&self) -> u64 {
        self.pos_inf + self.neg_inf
    }

    /// How many elements are NaN or infinite.
    pub fn non_finite(&self) -> u64 {
        self.nan + self.inf()
    }

    /// The greatest finite magnitude; 0 when nothing is finite.
    pub fn max_abs(&self) -> f64 {
        self.min.abs().max(self.max.abs()).max(0.0)
    }

    /// The Frobenius norm of the finite values.
    pub fn norm(&self) -> f64 {
        if self.finite == 0 { 0.0 } else { self.rms * (self.finite as f64).sqrt() }
    }
}

/// A piece of a tensor that is split over several files, as ZeRO and FSDP save it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[cfg_attr(feature = "host", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Part {
    /// Its file's place in [`Run::files`](crate::Run::files).
    pub file: usize,
    /// The rank of the process that saved it, where that is known.
    pub rank: Option<u64>,
    /// How many of its elements are NaN or infinite.
    pub non_finite: u64,
}

/// One row of the tensor table.
#[derive(Clone, Debug, Default, PartialEq)]
#[cfg_attr(feature = "host", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Tensor {
    /// Its place in [`Run::tensors`](crate::Run::tensors).
    pub index: usize,
    /// Its file's place in [`Run::files`](crate::Run::files).
    pub file: usize,
    /// Nested keys joined with `/`, such as `model/layers.0.weight`.
    pub name: String,
    /// The element type as stored.
    pub dtype: Dtype,
    /// The size of each dimension; empty for a scalar.
    pub shape: Vec<u64>,
    /// What it is for.
    pub role: Role,
    /// Which model it belongs to.
    pub origin: Origin,
    /// `None` when the values could not be read, or are packed bits stored under a float dtype.
    pub stats: Option<Stats>,
    /// For optimizer state: its parameter's position in the optimizer.
    pub position: Option<u64>,
    /// For optimizer state and gradients: its parameter's place in the tensor table, where that is certain.
    pub parameter: Option<usize>,
    /// The pieces that could be read. Empty for a tensor that is stored whole in its own file.
    pub parts: Vec<Part>,
    /// What [`plain_key`](Self::plain_key) gives, or empty if that is the [`key`](Self::key).
    pub parameter_name: String,
}

impl Tensor {
    /// The number of elements.
    pub fn numel(&self) -> u64 {
        self.shape.iter().fold(1, |count, &size| count.saturating_mul(size))
    }

    /// The last key of the name: `layers.0.weight` in `model/layers.0.weight`.
    pub fn key(&self) -> &str {
        self.name.rsplit_once('/').map_or(&self.name, |(_, key)| key)
    }

    /// The key without what wrappers such as `torch.compile`, DDP and PEFT add to it. For optimizer state whose
    /// parameter is joined from several tensors as it loads, that parameter's name.
    pub fn plain_key(&self) -> &str {
        if self.parameter_name.is_empty() { self.key() } else { &self.parameter_name }
    }

    /// The name before the last key: `model` in `model/layers.0.weight`.
    pub fn container(&self) -> &str {
        self.name.rsplit_once('/').map_or("", |(container, _)| container)
    }

    /// Whether it has elements and all of them are zero.
    pub fn is_all_zero(&self) -> bool {
        self.stats.is_some_and(|stats| stats.zeros > 0 && stats.zeros == self.numel())
    }
}
