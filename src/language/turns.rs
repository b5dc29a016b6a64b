//! Turns a conversation into tokens, and finds those that are trained: for each turn of the assistant, all from the end
//! of its header to the start of the next turn.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use chrono::NaiveDate;
use serde_json::Value;

use super::chats::{Chat, ChatRecord, message};
use super::model::Contents;
use super::template::ChatTemplate;

/// Stands for a turn's text. Its characters are for private use, so that no template has them.
const MARK: &str = "\u{e000}\u{e001}\u{e002}";

/// A conversation's tokens, each with whether it is trained.
pub(super) type Tokens = Vec<(u32, bool)>;

pub(super) struct TurnReader<'a> {
    contents: &'a Contents,
    template: Option<ChatTemplate>,
    /// What the template writes before an answer and after it.
    header: String,
    ending: String,
}

fn common_length(a: &str, b: &str) -> usize {
    a.chars().zip(b.chars()).take_while(|(a, b)| a == b).map(|(c, _)| c.len_utf8()).sum()
}

impl<'a> TurnReader<'a> {
    pub fn new(contents: &'a Contents, date: NaiveDate) -> Result<Self> {
        let template = ChatTemplate::of(&contents.codec, date)?;
        let [mut header, mut ending] = [String::new(), String::new()];
        if let Some(template) = &template {
            let probe = [message("user", "a"), message("assistant", MARK)];
            let render = |count: usize, prompts| template.render(&probe[..count], &Value::Null, prompts);
            let prompt = render(1, true).context("a user's turn")?;
            header = prompt[common_length(&prompt, &render(1, false)?)..].to_owned();
            ending = render(2, false)?.split_once(MARK).unwrap_or_default().1.to_owned();
        }
        Ok(Self { contents, template, header, ending })
    }

    /// Whether the template loses a system message once an answer ends the conversation, as Mistral's does.
    pub fn drops_system_message(&self) -> bool {
        let probe = [message("system", MARK), message("user", "a"), message("assistant", "b")];
        let rendered =
            self.template.as_ref().and_then(|template| template.render(&probe, &Value::Null, false).ok());
        rendered.is_some_and(|text| !text.contains(MARK))
    }

    pub fn tokens(&self, sample: &ChatRecord) -> Result<Tokens> {
        let codec = &self.contents.codec;
        let mut tokens = match (sample, &self.template) {
            (ChatRecord::Text(text), _) => self.plain(text, 0)?,
            (ChatRecord::Pair([prompt, completion]), None) => {
                self.plain(&format!("{prompt}{completion}"), prompt.len())?
            }
            (ChatRecord::Pair([prompt, completion]), Some(template)) => {
                let messages = vec![message("user", prompt), message("assistant", completion)];
                self.of_chat(template, &Chat { messages, tools: Value::Null })?
            }
            (ChatRecord::Chat(chat), template) => {
                let missing =
                    "the model has no chat template; take one that has, or give lines with \"text\"";
                self.of_chat(template.as_ref().context(missing)?, chat)?
            }
        };
        // Nothing comes before the first token to predict it.
        tokens.iter_mut().take(1).for_each(|(_, is_trained)| *is_trained = false);
        ensure!(tokens.iter().any(|&(_, is_trained)| is_trained), "it has no token to train on");
        let beyond = tokens.iter().find(|&&(token, _)| token as usize >= self.contents.decoder.vocabulary);
        if let Some((token, _)) = beyond {
            anyhow::bail!("it has the token {token} {:?}, which the model lacks", codec.decode(&[*token])?);
        }
        Ok(tokens)
    }

    /// A text with no template, which is trained from byte `start` on.
    fn plain(&self, text: &str, start: usize) -> Result<Tokens> {
        let codec = &self.contents.codec;
        let own = codec.encode(text)?.into_iter().map(|(token, bytes)| (token, bytes.end > start));
        let mut tokens = Vec::from_iter(own);
        if !tokens.iter().map(|(token, _)| token).take(codec.opening.len()).eq(&codec.opening) {
            tokens.splice(..0, codec.opening.iter().map(|&token| (token, false)));
        }
        let last = tokens.last().map(|&(token, _)| token);
        tokens.extend(codec.closing.filter(|&closing| last != Some(closing)).map(|closing| (closing, true)));
        Ok(tokens)
    }

    fn of_chat(&self, template: &ChatTemplate, chat: &Chat) -> Result<Tokens> {
        let whole = template.render(&chat.messages, &chat.tools, false)?;
        let calls = chat.messages.iter().filter_map(|message| message["tool_calls"].as_array()).flatten();
        for name in calls.filter_map(|call| call["function"]["name"].as_str()) {
            let source = self.contents.codec.template.as_deref().unwrap_or_default();
            ensure!(
                source.contains("tool_calls"),
                "the model's chat template would leave out its call of {name:?}"
            );
        }
        let span = |turn: usize| {
            let found = self.by_prefixes(template, chat, &whole, turn);
            found.or_else(|| self.by_mark(template, chat, &whole, turn)).with_context(|| {
                format!("the chat template leaves unclear where message {} begins and ends", turn + 1)
            })
        };
        let spans = chat.trained_turns().map(span).collect::<Result<Vec<_>>>()?;
        let is_trained =
            |bytes: Range<usize>| spans.iter().any(|span| span.start <= bytes.start && bytes.end <= span.end);
        let tokens = self.contents.codec.encode(&whole)?;
        Ok(tokens.into_iter().map(|(token, bytes)| (token, is_trained(bytes))).collect())
    }

    /// The bytes of a turn, if the template renders all up to its end the same whatever follows.
    fn by_prefixes(
        &self,
        template: &ChatTemplate,
        chat: &Chat,
        whole: &str,
        turn: usize,
    ) -> Option<Range<usize>> {
        let before = template.render(&chat.messages[..turn], &chat.tools, true).ok()?;
        let through = template.render(&chat.messages[..=turn], &chat.tools, false).ok()?;
        (turn > 0 && through.starts_with(&before) && whole.starts_with(&through))
            .then_some(before.len()..through.len())
    }

    /// For any other template: the same conversation with a mark as this turn shows what comes before and after it.
    fn by_mark(
        &self,
        template: &ChatTemplate,
        chat: &Chat,
        whole: &str,
        turn: usize,
    ) -> Option<Range<usize>> {
        let mut messages = chat.messages.clone();
        messages[turn] = message("assistant", MARK);
        let marked = template.render(&messages, &chat.tools, false).ok()?;
        let (before, after) = marked.split_once(MARK)?;
        // A prompt may go on after its header, as to open the model's thoughts.
        let start = match self.header.split_inclusive('\n').find(|line| !line.trim().is_empty()) {
            _ if !self.header.is_empty() && before.ends_with(&self.header) => before.len(),
            Some(line) => before.rfind(line)? + line.len(),
            None => before.trim_end_matches(' ').len(),
        };
        let rest = &after[common_length(after, &self.ending)..];
        let end = whole.strip_suffix(rest)?.len();
        (whole.starts_with(&before[..start]) && start <= end).then_some(start..end)
    }

    /// The tokens that ask for an answer to a user's turn. A model with no template goes on with the text.
    pub fn prompt(&self, system: Option<&str>, text: &str) -> Result<Vec<u32>> {
        let codec = &self.contents.codec;
        let (opening, text) = match &self.template {
            Some(template) => {
                let turns = system.map(|system| message("system", system)).into_iter();
                let messages = Vec::from_iter(turns.chain([message("user", text)]));
                (&[][..], template.render(&messages, &Value::Null, true).context("the prompt")?)
            }
            None => {
                ensure!(system.is_none(), "the model has no chat template, and so takes no --system");
                (&codec.opening[..], text.to_owned())
            }
        };
        Ok(opening.iter().copied().chain(codec.encode(&text)?.into_iter().map(|(token, _)| token)).collect())
    }

    /// The special token by which the template ends the assistant's turn.
    pub fn end_of_turn(&self) -> Result<Option<u32>> {
        let codec = &self.contents.codec;
        let mut tokens = codec.encode(self.ending.trim())?.into_iter().map(|(token, _)| token);
        Ok(tokens.next().filter(|&token| codec.decode(&[token]).is_ok_and(|text| text.is_empty())))
    }
}
