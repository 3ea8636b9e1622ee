//! A chat template, in the Jinja environment that transformers gives it.

use std::ops::Range;
use std::path::PathBuf;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::ValueKind;
use minijinja::{AutoEscape, Environment, Error, ErrorKind, Value};

use super::tojson::{python_float, tojson};
use crate::limits::TEMPLATE_FUEL;

const NAME: &str = "chat template";
/// Marks both ends of a `{% generation %}` block. Unicode reserves these for a program's own use.
const MARK: &str = "\u{fdd0}\u{fdef}\u{fdd0}";

pub struct Template {
    path: PathBuf,
    environment: Environment<'static>,
    /// Whether the template itself says what the assistant generates.
    pub marks_generation: bool,
}

pub struct Rendered {
    pub text: String,
    /// The bytes inside `{% generation %}` blocks.
    pub generated: Vec<Range<usize>>,
}

impl Template {
    pub fn compile(path: PathBuf, source: &str, special_tokens: &[(&'static str, String)]) -> Result<Self, String> {
        let invalid = |cause| format!("the chat template in {} is not valid ({cause}); correct it", path.display());
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build().map_err(invalid)?);
        environment.set_auto_escape_callback(|_| AutoEscape::None);
        environment.set_fuel(Some(TEMPLATE_FUEL));
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_filter("tojson", tojson);
        match_python(&mut environment);
        environment.add_filter("mark_generation", |text: String| format!("{MARK}{text}{MARK}"));
        environment.add_function("raise_exception", |message: String| Err::<Value, _>(failure(message)));
        let now = jiff::Zoned::now();
        environment.add_function("strftime_now", move |format: String| {
            jiff::fmt::strtime::format(&format, &now).map_err(|cause| failure(cause.to_string()))
        });
        for (name, token) in special_tokens {
            environment.add_global(*name, token.clone());
        }
        let translated = translate_generation_tags(source);
        let marks_generation = translated != source;
        environment.add_template_owned(NAME, translated).map_err(invalid)?;
        Ok(Self { path, environment, marks_generation })
    }

    pub fn render(&self, context: Value) -> Result<Rendered, String> {
        let marked =
            self.environment.get_template(NAME).and_then(|template| template.render(context)).map_err(|e| {
                let path = self.path.display();
                match e.kind() {
                    ErrorKind::OutOfFuel => {
                        format!(
                            "the chat template in {path} runs past the limit of {TEMPLATE_FUEL} steps; check its loops"
                        )
                    }
                    _ => format!("the chat template in {path} rejects this row ({e}); correct the row or remove it"),
                }
            })?;
        let mut rendered = Rendered { text: String::with_capacity(marked.len()), generated: Vec::new() };
        for (index, part) in marked.split(MARK).enumerate() {
            let start = rendered.text.len();
            rendered.text.push_str(part);
            if index % 2 == 1 {
                rendered.generated.push(start..rendered.text.len());
            }
        }
        Ok(rendered)
    }
}

/// Where MiniJinja differs from Jinja in ways that real templates meet.
fn match_python(environment: &mut Environment) {
    let spell = |value: &Value| match f64::try_from(value.clone()) {
        Ok(number) if value.kind() == ValueKind::Number && !value.is_integer() => python_float(number),
        _ => value.to_string(),
    };
    environment.add_filter("string", move |value: Value| spell(&value));
    environment.set_formatter(move |out, _, value| Ok(out.write_str(&spell(value))?));
    environment.add_test("iterable", |value: Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: Value| {
        matches!(value.kind(), ValueKind::Seq | ValueKind::Map | ValueKind::String | ValueKind::Undefined)
    });
}

pub fn failure(message: String) -> Error {
    Error::new(ErrorKind::InvalidOperation, message)
}

/// Turns transformers' own `{% generation %}` tag into a filter block, keeping its whitespace control.
fn translate_generation_tags(source: &str) -> String {
    let tags = source.split("{%").enumerate().map(|(index, part)| {
        let tag = part.split_once("%}").filter(|_| index > 0).map(|(tag, _)| tag.trim_matches(['-', '+']).trim());
        match tag {
            Some("generation") => part.replacen("generation", "filter mark_generation", 1),
            Some("endgeneration") => part.replacen("endgeneration", "endfilter", 1),
            _ => part.to_owned(),
        }
    });
    tags.collect::<Vec<_>>().join("{%")
}
