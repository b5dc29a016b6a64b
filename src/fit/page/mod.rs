//! A run as one HTML file: its curves, and how its model does on each class.

use serde_json::json;

use super::run::Run;
use crate::base::page;
use crate::engine::train::evaluation::Evaluation;

/// With more classes than this, the page has no confusion matrix.
const MOST_CLASSES: usize = 200;

impl Run<'_> {
    /// The page, with the run's [`evaluations`](Self::evaluations). It needs no network. Its heading names the model as
    /// `title`, above the lines of `run`.
    pub fn html(&self, title: &str, run: &[String], evaluations: &[(&str, Evaluation)]) -> String {
        let mut facts =
            Vec::from_iter(self.best_epoch().map(|best| ("Best epoch".to_owned(), best.epoch.to_string())));
        let mut scores = Vec::new();
        for (set, evaluation) in evaluations {
            let mut figures = vec![format!("loss {:.4e}", evaluation.loss)];
            figures.extend(evaluation.accuracy.map(|share| format!("accuracy {:.2}%", 100.0 * share)));
            figures.extend(evaluation.r_squared.map(|share| format!("R² {share:.5}")));
            facts.push((format!("On the {set} data"), figures.join(", ")));

            let classes = evaluation.classes();
            let count =
                |label, answer| evaluation.comparison.confusion.get(&(label, answer)).copied().unwrap_or(0);
            let row = |label: usize| Vec::from_iter(classes.iter().map(|answer| count(label, answer.class)));
            let confusion = (classes.len() <= MOST_CLASSES)
                .then(|| Vec::from_iter(classes.iter().map(|scored| row(scored.class))));
            let named = classes.iter().map(|scored| {
                let mut entry = json!(scored);
                entry["name"] = self
                    .classes()
                    .and_then(|names| names.get(scored.class).cloned())
                    .unwrap_or(scored.class.to_string())
                    .into();
                entry
            });
            scores.push(json!({ "set": set, "classes": Vec::from_iter(named), "confusion": confusion }));
        }
        let data = json!({
            "kind": "Training",
            "model": title,
            "run": run,
            "facts": facts,
            "history": self.history(),
            "scores": scores,
        });
        page::html(include_str!("page.html"), include_str!("page.js"), &data)
    }
}
