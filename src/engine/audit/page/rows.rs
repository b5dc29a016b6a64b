//! The rows that are most likely to be mislabelled, for people to look at.

use serde_json::{Value, json};

use crate::base::page;
use crate::engine::audit::rows::RowAudit;

/// So many rows are shown.
pub(crate) const SUSPECTS: usize = 48;
pub(super) const SECTION: &str = include_str!("rows.html");
pub(super) const SCRIPT: &str = include_str!("rows.js");

/// A [`RowAudit`] of a data set, with its most suspect rows.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RowReport {
    /// The figures.
    pub audit: RowAudit,
    /// Each row's number in its file, from 0. Rows without a target have none here.
    pub numbers: Vec<usize>,
    /// The first of [`RowAudit::ranking`].
    pub suspects: Vec<Suspect>,
}

/// A row that may be mislabelled.
#[derive(Clone, Debug, Default, serde::Serialize)]
#[non_exhaustive]
pub struct Suspect {
    /// Its number in its file, from 0.
    pub row: usize,
    /// As in [`RowAudit`].
    pub loss: f32,
    /// Likewise.
    pub gradient_norm: f32,
    /// Likewise.
    pub influence: Option<f32>,
    /// Its target, if that is short.
    pub label: Option<String>,
    /// What the model gives in its place.
    pub answer: Option<String>,
    /// Its image's file, its conversation, or its first values.
    pub text: String,
    #[serde(skip)]
    pub(crate) picture: Option<Value>,
}

impl RowAudit {
    /// The rows' places, with the most likely to be mislabelled first: by falling loss. With a test set, a row's loss counts
    /// up to twice as its gradient opposes the test set's, and down to nothing as it agrees. Figures that are not finite
    /// come before all others.
    pub fn ranking(&self) -> Vec<usize> {
        let along = |row: usize| match (&self.influence, self.gradient_norm[row]) {
            (Some(influence), norm) if norm > 0.0 => influence[row] / norm,
            _ => 0.0,
        };
        let finite = (0..self.loss.len()).map(|row| along(row).abs()).filter(|size| size.is_finite());
        let most = finite.fold(f32::MIN_POSITIVE, f32::max);
        let harm = |row: usize| self.loss[row] * (1.0 - along(row) / most);
        let harm = |row: usize| if harm(row).is_finite() { harm(row) } else { f32::INFINITY };
        let mut rows = Vec::from_iter(0..self.loss.len());
        rows.sort_by(|&a, &b| harm(b).total_cmp(&harm(a)));
        rows
    }
}

impl RowReport {
    /// `describe` completes the suspects, and also gets their places in the audit.
    #[cfg_attr(not(feature = "fit"), allow(dead_code))]
    pub(crate) fn new<E>(
        audit: RowAudit,
        numbers: Vec<usize>,
        describe: impl FnOnce(&[usize], &mut [Suspect]) -> Result<(), E>,
    ) -> Result<Self, E> {
        let mut places = audit.ranking();
        places.truncate(SUSPECTS);
        let suspect = |&at: &usize| Suspect {
            row: numbers[at],
            loss: audit.loss[at],
            gradient_norm: audit.gradient_norm[at],
            influence: audit.influence.as_ref().map(|all| all[at]),
            ..Suspect::default()
        };
        let mut suspects = Vec::from_iter(places.iter().map(suspect));
        describe(&places, &mut suspects)?;
        Ok(Self { audit, numbers, suspects })
    }

    /// In sentences: what the suspects are ranked by, and how far to trust that.
    pub fn caveats(&self) -> [&'static str; 3] {
        let ranking = match self.audit.influence {
            Some(_) => {
                "Ranked by loss, and by how directly a step on the row works against the test set, whose labels must be right."
            }
            None => "Ranked by loss.",
        };
        let limit =
            "A model that has learnt a wrong label by heart hides it, so audit one that was stopped early.";
        let trust =
            "Hard or rare rows rank high too, and some always come first: check each before you change it.";
        [ranking, limit, trust]
    }

    /// A page with these rows alone. See [`AuditPage::html`](crate::AuditPage::html).
    pub fn html(&self, title: &str, run: &[String]) -> String {
        let data = json!({ "kind": "Audit of rows", "model": title, "run": run, "facts": [], "rows": self.for_page() });
        page::html(SECTION, SCRIPT, &data)
    }

    pub(super) fn for_page(&self) -> Value {
        let pictures = Vec::from_iter(self.suspects.iter().map(|suspect| &suspect.picture));
        json!({ "count": self.numbers.len(), "caveats": self.caveats(), "suspects": self.suspects, "pictures": pictures })
    }
}
