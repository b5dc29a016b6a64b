//! Renders a conversation by the model's own chat template, as transformers does.

use std::fmt::Write;
use std::io;
use std::time::SystemTime;

use anyhow::{Context, Result, anyhow};
use chrono::{DateTime, NaiveDate};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Serde};
use minijinja::{Environment, ErrorKind};
use serde::Serialize;
use serde_json::ser::{Formatter, PrettyFormatter, Serializer};
use serde_json::{Map, Value};

use super::vocabulary::TextCodec;

const NAME: &str = "chat template";
/// The most instructions of one rendering, so that a damaged template ends.
const FUEL: u64 = 1 << 26;
/// The function by which a template asks for the date.
pub(super) const CLOCK: &str = "strftime_now";

pub(super) struct ChatTemplate {
    environment: Environment<'static>,
    specials: Map<String, Value>,
}

/// In UTC.
pub(super) fn today() -> NaiveDate {
    let seconds = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    DateTime::from_timestamp(seconds as i64, 0).unwrap_or_default().date_naive()
}

fn fault(message: impl ToString) -> minijinja::Error {
    minijinja::Error::new(ErrorKind::InvalidOperation, message.to_string())
}

impl ChatTemplate {
    /// `None` if the model has none.
    pub fn of(codec: &TextCodec, date: NaiveDate) -> Result<Option<Self>> {
        let Some(source) = &codec.template else { return Ok(None) };
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment.set_fuel(Some(FUEL));
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_function("raise_exception", |message: String| Err::<(), _>(fault(message)));
        environment.add_function(CLOCK, move |form: String| {
            let mut text = String::new();
            let midnight = date.and_time(Default::default());
            write!(text, "{}", midnight.format(&form)).map(|()| text).map_err(fault)
        });
        environment.add_filter("tojson", to_json);
        environment
            .add_test("iterable", |value: &minijinja::Value| !value.is_none() && value.try_iter().is_ok());
        // These tags of transformers only mark the assistant's text.
        let tags = [(" generation ", " if true "), (" endgeneration ", " endif ")];
        let source = tags.iter().fold(source.clone(), |source, (tag, plain)| {
            let source = source.replace(&format!("{{%{tag}"), &format!("{{%{plain}"));
            source.replace(&format!("{{%-{tag}"), &format!("{{%-{plain}"))
        });
        environment.add_template_owned(NAME, source).context("the model's chat template is damaged")?;
        Ok(Some(Self { environment, specials: codec.specials.clone() }))
    }

    /// With `prompts`, the header of the assistant's next turn follows the messages.
    pub fn render(&self, messages: &[Value], tools: &Value, prompts: bool) -> Result<String> {
        let mut context = self.specials.clone();
        context.insert("messages".to_owned(), messages.into());
        context.insert("tools".to_owned(), tools.clone());
        context.insert("documents".to_owned(), Value::Null);
        context.insert("add_generation_prompt".to_owned(), prompts.into());
        let rendered = self.environment.get_template(NAME)?.render(Serde(&context));
        rendered.map_err(|cause| anyhow!("the model's chat template refuses it: {cause}"))
    }
}

/// Python's `json.dumps`, with no escapes beyond those that JSON needs.
fn to_json(value: minijinja::Value, settings: Kwargs) -> Result<String, minijinja::Error> {
    let indent = settings.get::<Option<usize>>("indent")?.map(|spaces| " ".repeat(spaces.min(64)));
    if settings.get::<Option<bool>>("ensure_ascii")? == Some(true) {
        return Err(fault("tojson with ensure_ascii is not supported"));
    }
    settings.assert_all_used()?;
    let mut text = Vec::new();
    let written = match &indent {
        Some(indent) => {
            let pretty = PrettyFormatter::with_indent(indent.as_bytes());
            value.serialize(&mut Serializer::with_formatter(&mut text, pretty))
        }
        None => value.serialize(&mut Serializer::with_formatter(&mut text, Spaced)),
    };
    written.map_err(fault)?;
    String::from_utf8(text).map_err(fault)
}

/// One line, with a space after each comma and colon.
struct Spaced;

impl Formatter for Spaced {
    fn begin_array_value<W: ?Sized + io::Write>(&mut self, writer: &mut W, first: bool) -> io::Result<()> {
        writer.write_all(if first { b"" } else { b", " })
    }

    fn begin_object_key<W: ?Sized + io::Write>(&mut self, writer: &mut W, first: bool) -> io::Result<()> {
        self.begin_array_value(writer, first)
    }

    fn begin_object_value<W: ?Sized + io::Write>(&mut self, writer: &mut W) -> io::Result<()> {
        writer.write_all(b": ")
    }
}
