//! The audit of each conversation in a file of chats.

use std::path::Path;

use anyhow::Result;

use super::model::LanguageModel;
use super::packing::Packs;
use super::task::{ChatOptions, PIECE_TOKENS, tokens_in};
use super::template;
use super::turns::TurnReader;
use crate::backend::device::Device;
use crate::base;
use crate::data::messages::{Notices, typed};
use crate::engine::audit::page::rows::RowReport;
use crate::engine::audit::rows::RowAudit;
use crate::engine::options::Options;
use crate::fit::rows::audit;
use crate::system::loss::Loss;

impl LanguageModel {
    /// Audits each conversation of a file as a row, against any chats to `test` on. A loss is the mean over the trained
    /// tokens, as in fine-tuning. `report` gets the conversations that are done, and the count of all.
    pub fn audit_rows(
        &self,
        device: &Device,
        options: &Options,
        (chats, test): (&Path, Option<&Path>),
        notices: &Notices,
        report: impl FnMut(usize, usize),
    ) -> base::Result<RowReport> {
        let run = || -> Result<_> {
            let reader = TurnReader::new(&self.contents, template::today())?;
            let limit = self.contents.decoder.context;
            let read = |path: &Path| {
                tokens_in(path, &reader, limit, &ChatOptions::new(path, ""), notices).map(Packs::apart)
            };
            let (chats, test) = (read(chats)?, test.map(read).transpose()?);
            let longest = test.iter().chain([&chats]).map(|set| set.lengths[0]).max().unwrap_or(1);
            let batch = (PIECE_TOKENS / longest).max(1);
            let options =
                Options { loss: Loss::CrossEntropy, batch, class_axis: Some(-1), ..options.clone() };
            let sets = (&chats as _, test.as_ref().map(|test| test as _));
            let found = audit(device, &self.network(longest, false)?, &options, sets, report)?;

            let in_order = |column: Vec<f32>| chats.by_conversation(&column);
            let found = RowAudit {
                loss: in_order(found.loss),
                gradient_norm: in_order(found.gradient_norm),
                influence: found.influence.map(in_order),
            };
            RowReport::new(found, (0..chats.conversations().len()).collect(), |rows, suspects| {
                rows.iter().zip(suspects).try_for_each(|(&row, suspect)| {
                    let tokens = Vec::from_iter(chats.conversations()[row].iter().map(|&(token, _)| token));
                    self.contents.codec.decode(&tokens).map(|text| suspect.text = text)
                })
            })
        };
        run().map_err(typed)
    }
}
