//! Reads a file of chats: JSON Lines or a JSON array, in each of the usual forms.

use std::fmt;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use encoding_rs::UTF_8;
use serde_json::{Value, json};

use crate::base::file::read_at_most;
use crate::base::limits::MAX_TABLE_BYTES;

const ROLES: [&str; 6] = ["system", "developer", "user", "assistant", "tool", "ipython"];

#[derive(Debug, PartialEq)]
pub(super) enum ChatRecord {
    Chat(Chat),
    /// A prompt and its completion.
    Pair([String; 2]),
    Text(String),
}

#[derive(Debug, PartialEq)]
pub(super) struct Chat {
    /// Each has a `role` and a `content`, and whatever else the file gave it.
    pub messages: Vec<Value>,
    pub tools: Value,
}

/// Where a sample lies in its file.
#[derive(Clone, Copy, Debug)]
pub(super) enum Spot {
    Line(usize),
    /// In an array.
    Item(usize),
}

impl fmt::Display for Spot {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Line(number) => write!(f, "line {number}"),
            Self::Item(number) => write!(f, "item {number}"),
        }
    }
}

impl Chat {
    /// The numbers of the assistant's messages, but for those with a `weight` of 0.
    pub fn trained_turns(&self) -> impl Iterator<Item = usize> {
        let is_trained = |message: &Value| message["role"] == "assistant" && message["weight"] != 0.0;
        (0..self.messages.len()).filter(move |&turn| is_trained(&self.messages[turn]))
    }
}

pub(super) fn message(role: &str, content: &str) -> Value {
    json!({ "role": role, "content": content })
}

pub(super) fn read(path: &Path) -> Result<Vec<(Spot, ChatRecord)>> {
    let bytes = read_at_most(path, |_| MAX_TABLE_BYTES as u64)?;
    parse(&bytes).with_context(|| path.display().to_string())
}

pub(super) fn parse(bytes: &[u8]) -> Result<Vec<(Spot, ChatRecord)>> {
    for (start, kind) in
        [(&b"\x1f\x8b"[..], "gzipped"), (b"PK\x03\x04", "a zip archive"), (b"PAR1", "Parquet")]
    {
        ensure!(!bytes.starts_with(start), "it is {kind}; save it as plain JSON Lines");
    }
    let (text, encoding, is_damaged) = UTF_8.decode(bytes);
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    if let Some(at) = text.find(|c| c == '\0' || is_damaged && c == char::REPLACEMENT_CHARACTER) {
        let line = Spot::Line(text[..at].matches('\n').count() + 1);
        bail!("{line}: it is not valid {}; save the file as UTF-8", encoding.name());
    }
    let mut samples = Vec::new();
    let mut rest = &text[..];
    let mut line = 1;
    loop {
        // Files that were joined may each have had a byte-order mark.
        let start = rest.trim_start_matches(|c: char| c.is_whitespace() || "\u{feff}\x1a".contains(c));
        line += rest[..rest.len() - start.len()].matches('\n').count();
        let mut values = serde_json::Deserializer::from_str(start).into_iter::<Value>();
        let Some(value) = values.next() else { break };
        let value = value.map_err(|cause| syntax_fault(&cause, line, start.starts_with('[')))?;
        let records = match value {
            Value::Array(items) if items.first().is_none_or(|first| !is_message(first)) => {
                Vec::from_iter((1..).map(Spot::Item).zip(items))
            }
            record => vec![(Spot::Line(line), record)],
        };
        for (spot, record) in records {
            samples.push((spot, sample(&record).with_context(|| spot.to_string())?));
        }
        let (read, after) = start.split_at(values.byte_offset());
        line += read.matches('\n').count();
        rest = after;
    }
    ensure!(!samples.is_empty(), "it holds no conversation");
    Ok(samples)
}

/// A line that is cut off only fails in the next one, so a record is blamed where it starts.
fn syntax_fault(cause: &serde_json::Error, first_line: usize, is_array: bool) -> anyhow::Error {
    let line = first_line + if is_array { cause.line().saturating_sub(1) } else { 0 };
    let message = cause.to_string();
    anyhow!("line {line}: it is not valid JSON: {}", message.split(" at line ").next().unwrap_or_default())
}

fn is_message(value: &Value) -> bool {
    value.get("role").or(value.get("from")).is_some()
}

fn text<'a>(record: &'a Value, key: &str) -> Result<&'a str> {
    let value = record.get(key).with_context(|| format!("it has no \"{key}\""))?;
    value.as_str().with_context(|| format!("its \"{key}\" must be text, and is {:.60}", value.to_string()))
}

/// Empty if it is missing.
fn optional_text<'a>(record: &'a Value, key: &str) -> Result<&'a str> {
    if record[key].is_null() { Ok("") } else { text(record, key) }
}

fn sample(record: &Value) -> Result<ChatRecord> {
    let has = |key: &&str| !record[key].is_null();
    let listed = |key: &str| messages(&record[key]).with_context(|| format!("in \"{key}\""));
    let mut messages = match ["messages", "conversations", "instruction", "prompt", "text"]
        .into_iter()
        .find(has)
    {
        _ if record.is_array() => messages(record)?,
        Some("instruction") => alpaca(record)?,
        Some("prompt") if record["prompt"].is_array() => {
            let mut prompt = listed("prompt")?;
            prompt.iter_mut().for_each(|message| message["weight"] = 0.into());
            [prompt, listed("completion")?].concat()
        }
        Some("prompt") => {
            let pair = [text(record, "prompt")?, text(record, "completion")?];
            if !has(&"system") {
                return Ok(ChatRecord::Pair(pair.map(str::to_owned)));
            }
            vec![message("user", pair[0]), message("assistant", pair[1])]
        }
        Some("text") => {
            ensure!(!text(record, "text")?.is_empty(), "its \"text\" is empty");
            return Ok(ChatRecord::Text(text(record, "text")?.to_owned()));
        }
        Some(key) => listed(key)?,
        None => bail!(
            "it must be an object with \"messages\", with \"prompt\" and \"completion\", with \"text\", with \
             \"conversations\", or with \"instruction\" and \"output\""
        ),
    };
    let system = optional_text(record, "system")?;
    if !system.is_empty() && messages.first().is_none_or(|first| first["role"] != "system") {
        messages.insert(0, message("system", system));
    }
    let tools = match &record["tools"] {
        Value::String(text) if text.is_empty() => Value::Null,
        Value::String(text) => serde_json::from_str(text).context("its \"tools\" are not valid JSON")?,
        tools => tools.clone(),
    };
    let chat = Chat { messages, tools };
    ensure!(chat.trained_turns().next().is_some(), "it has no turn of the assistant to train on");
    Ok(ChatRecord::Chat(chat))
}

fn alpaca(record: &Value) -> Result<Vec<Value>> {
    let history = serde_json::from_value::<Option<Vec<[String; 2]>>>(record["history"].clone());
    let mut turns = history.context("its \"history\" must hold pairs of texts")?.unwrap_or_default();
    let parts =
        [text(record, "instruction")?, optional_text(record, "input")?, optional_text(record, "context")?];
    let request = Vec::from_iter(parts.into_iter().filter(|part| !part.is_empty())).join("\n\n");
    let answer =
        if record["output"].is_null() && !record["response"].is_null() { "response" } else { "output" };
    turns.push([request, text(record, answer)?.to_owned()]);
    Ok(turns.iter().flat_map(|[asked, said]| [message("user", asked), message("assistant", said)]).collect())
}

fn messages(list: &Value) -> Result<Vec<Value>> {
    let list = list.as_array().context("there must be a list of messages")?;
    (1..).zip(list).map(|(number, given)| plain(given).with_context(|| format!("message {number}"))).collect()
}

/// A message as a template takes it.
fn plain(given: &Value) -> Result<Value> {
    let mut fields = given.as_object().context("it must be an object with \"role\" and \"content\"")?.clone();
    // Tables give each message every key, with null where it had none.
    fields.retain(|_, value| !value.is_null());
    let [role_key, content_key] =
        if given["from"].is_null() { ["role", "content"] } else { ["from", "value"] };
    let role = text(given, role_key)?.trim().to_lowercase();
    let role = match &*role {
        "human" => "user",
        "gpt" | "model" => "assistant",
        role => role,
    };
    ensure!(ROLES.contains(&role), "its role {role:.60?} is none of system, user, assistant and tool");
    let content = match &given[content_key] {
        Value::Null if fields.contains_key("tool_calls") => String::new(),
        Value::Array(parts) => parts
            .iter()
            .map(|part| text(part, "text").context("only text can be trained on"))
            .collect::<Result<_>>()?,
        _ => text(given, content_key)?.to_owned(),
    };
    if let Some(weight) = fields.get("weight").filter(|&weight| *weight != 0.0 && *weight != 1.0) {
        bail!("its weight must be 0 or 1, and is {weight}");
    }
    // OpenAI's files have a call's arguments as text, which a template would quote once more.
    let calls = fields.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten();
    for arguments in calls.filter_map(|call| call.pointer_mut("/function/arguments")) {
        if let Value::String(text) = arguments {
            *arguments = serde_json::from_str(text).context("a tool's arguments are not valid JSON")?;
        }
    }
    fields.retain(|key, _| key != role_key && key != content_key);
    fields.extend([("role".to_owned(), role.into()), ("content".to_owned(), content.into())]);
    Ok(fields.into())
}
