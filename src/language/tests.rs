//! The parts that need no model. `python/tests/test_language.py` compares whole runs with transformers and peft.

use serde_json::json;

use super::chats::{self, ChatRecord};
use super::gguf::GgufFile;
use super::packing::Packs;
use crate::fit::examples::Examples;
use crate::tests::allocations::allocated;

const CLEAN: &str = r#"{"messages": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Thé\n\nnoir?"}, {"role": "assistant", "content": "茶"}]}"#;

fn samples(bytes: impl AsRef<[u8]>) -> Vec<ChatRecord> {
    chats::parse(bytes.as_ref()).unwrap().into_iter().map(|(_, sample)| sample).collect()
}

#[test]
fn each_form_and_each_way_to_save_it_gives_the_same_chats() {
    let want = samples(format!("{CLEAN}\n{CLEAN}\n"));
    let forms = [
        json!({ "system": "Be brief.", "prompt": "Thé\n\nnoir?", "completion": "茶" }),
        json!({ "system": "Be brief.", "instruction": "Thé", "input": "noir?", "output": "茶", "text": "all of it" }),
        json!({ "system": "Be brief.", "instruction": "Thé", "context": "noir?", "response": "茶" }),
        json!({ "id": 7, "conversations": [
            { "from": "system", "value": "Be brief." },
            { "from": "Human", "value": "Thé\n\nnoir?" },
            { "from": "gpt", "value": "茶", "weight": null },
        ] }),
        json!([
            { "role": "system", "content": "Be brief." },
            { "role": "user", "content": [{ "type": "text", "text": "Thé\n\nnoir?" }] },
            { "role": "assistant", "content": "茶", "tool_calls": null },
        ]),
    ];
    for form in forms {
        let texts = [
            format!("{form}\n{form}"),
            format!("\u{feff}{form}\r\n\r\n\u{feff}{form}\r\n"),
            format!("{form:#}\r{form:#}"),
            format!("[{form:#},\n{form}]"),
        ];
        texts.iter().for_each(|text| assert_eq!(samples(text), want, "{text}"));
        let wide =
            format!("\u{feff}{form}\n{form}").encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>();
        assert_eq!(samples(wide), want);
    }
}

#[test]
fn a_bad_line_is_named_with_its_cause() {
    let lines: [(&[u8], &str); 8] = [
        (&CLEAN.as_bytes()[..50], "it is not valid JSON"),
        (b"{\"text\": \"caf\xe9\"}", "it is not valid UTF-8"),
        (br#"{"question": "a"}"#, "it must be an object with \"messages\""),
        (br#"{"prompt": "a"}"#, "it has no \"completion\""),
        (br#"{"text": 5}"#, "its \"text\" must be text, and is 5"),
        (br#"{"messages": [{"role": "user", "content": "a"}]}"#, "it has no turn of the assistant"),
        (
            br#"{"messages": [{"role": "bot", "content": "a"}]}"#,
            "in \"messages\": message 1: its role \"bot\"",
        ),
        (br#"[{"role": "user", "content": [{"type": "image"}]}]"#, "message 1: only text can be trained on"),
    ];
    for (line, cause) in lines {
        let bytes = [CLEAN.as_bytes(), b"\n\n", line, b"\n", CLEAN.as_bytes()].concat();
        let error = format!("{:#}", chats::parse(&bytes).unwrap_err());
        assert!(error.starts_with(&format!("line 3: {cause}")), "{error}");
    }
}

#[test]
fn steps_have_their_conversations_and_little_padding() {
    let mut random = fastrand::Rng::with_seed(0);
    for (count, batch, outlier) in [(200_usize, 8, 0), (203, 8, 3000), (61, 4, 0), (7, 100, 0), (300, 32, 0)]
    {
        let mut sizes = Vec::from_iter((0..count).map(|_| random.usize(50..120) * random.usize(1..4)));
        sizes[0] = sizes[0].max(outlier);
        let conversations = sizes.iter().map(|&size| vec![(1, true); size]).collect();
        let (packs, rows) = Packs::for_training(conversations, batch, 4096);
        let order = Vec::from_iter(0..packs.count());
        let (mut padded, mut starts) = (0, Vec::new());
        for step in order.chunks(rows) {
            let (inputs, _) = packs.batch(step).unwrap();
            let [tokens, positions] =
                ["input_ids", "position_ids"].map(|name| inputs.get(name).unwrap().values());
            padded += tokens.len();
            starts.push(
                tokens.iter().zip(positions).filter(|&(&token, &at)| token == 1.0 && at == 0.0).count(),
            );
        }
        let tokens: usize = sizes.iter().sum();
        assert_eq!(packs.tokens(&order).unwrap().all, tokens as u64);
        assert_eq!((starts.len(), starts.iter().sum()), (count.div_ceil(batch), count));
        assert!(starts.iter().filter(|&&taken| taken != batch).count() <= 2, "{starts:?}");
        assert!(padded < tokens * 11 / 10, "{count} in steps of {batch}: {padded} for {tokens}");
    }
}

#[test]
fn a_damaged_gguf_file_gets_an_error_and_takes_little_memory() {
    let text = |text: &str| [&(text.len() as u64).to_le_bytes()[..], text.as_bytes()].concat();
    let [word, long] = [4, 8].map(|len| move |number: u64| number.to_le_bytes()[..len].to_vec());
    let header = [b"GGUF".to_vec(), word(3), long(1), long(1)];
    let note = [text("names"), word(9), word(8), long(2), text("a"), text("b")];
    let tensor = [text("w"), word(2), long(32), long(2), word(8), long(0)];
    let mut whole = [&header[..], &note, &tensor].concat().concat();
    whole.resize(whole.len().next_multiple_of(32) + 68, 0);
    let file = tempfile::NamedTempFile::new().unwrap();
    let open = |bytes: &[u8]| {
        std::fs::write(file.path(), bytes).unwrap();
        let (outcome, requested) = allocated(|| GgufFile::open(file.path()).map(drop));
        assert!(requested < 1 << 20);
        outcome
    };
    open(&whole).unwrap();
    assert!((0..whole.len()).all(|len| open(&whole[..len]).is_err()));
    let damaged = (0..whole.len() - 68)
        .filter(|&at| open(&[&whole[..at], &[0xff], &whole[at + 1..]].concat()).is_err());
    assert!(damaged.count() > 100);
}
