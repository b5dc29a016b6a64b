//! An audit's main figures in words, for the page and for a terminal.

use super::AuditPage;
use crate::base::text::{self, counted};
use crate::engine::audit::report::LayerAudit;

/// How many layers and inputs the rankings name.
const RANKED: usize = 3;

impl AuditPage<'_> {
    /// The main figures as sentences, each with a heading.
    pub fn facts(&self) -> Vec<(&'static str, String)> {
        let audit = self.audit;
        let depth = audit.nilpotency_index;
        let structure = format!(
            "{}, weight depth {depth}, {}; {} of B",
            counted(audit.layers.len(), "weight layer"),
            if audit.single_path { "single-path" } else { "multi-path" },
            counted(audit.layers.iter().map(|layer| layer.blocks.len()).sum(), "non-zero block"),
        );
        let mut facts = vec![("Structure", structure)];
        let term = |k: usize| match audit.term_norms[k] {
            0.0 => format!("term {k} is exactly 0"),
            norm => format!("term {k} has norm {}", number(norm)),
        };
        let mut shown = vec![0, depth.saturating_sub(1), depth];
        shown.dedup();
        facts.push(("Series", Vec::from_iter(shown.into_iter().map(term)).join(", ")));
        if let (Some(coarse), Some(fine)) = (audit.terms_for_10_percent, audit.terms_for_1_percent) {
            let enough = format!("{} for an error under 10%, {fine} for under 1%", counted(coarse, "term"));
            facts.push(("Truncation", enough));
        }
        if let Some(gain) = &audit.amplification {
            let bound = match (gain.bound, &gain.obstacle) {
                (Some(bound), _) => format!("at most {}", number(bound)),
                (None, why) => format!("no bound known, as {}", why.as_deref().unwrap_or_default()),
            };
            let found = gain.largest_found.map(|found| format!("; {} found on the data", number(found)));
            facts.push(("Amplification", bound + &found.unwrap_or_default()));
        }
        if let Some(curvature) = &audit.curvature {
            let bound = if curvature.is_settled { "" } else { "at least " };
            let eigenvalue = format!(
                "the Hessian's largest eigenvalue is {bound}{}",
                number(curvature.largest_eigenvalue)
            );
            let rate = curvature
                .stable_rate
                .map(|rate| format!(", so plain SGD needs a rate under {}", number(rate)));
            facts.push(("Curvature", eigenvalue + &rate.unwrap_or_default()));
        }
        let ranking = |entries: Vec<(String, f64)>| {
            Vec::from_iter(entries.iter().map(|(name, value)| format!("{name} ({})", number(*value))))
                .join(", ")
        };
        if !audit.critical_layers.is_empty() {
            let critical = audit.critical_layers.iter().take(RANKED).map(|&at| &audit.layers[at]);
            let critical = ranking(critical.map(|layer| (layer.name.clone(), layer.sensitivity)).collect());
            facts.push(("Critical layers", format!("{critical}, by ‖X*‖·‖Z‖")));
        }
        if let Some(all) = &audit.attributions {
            let leading = self.leading_inputs(RANKED).into_iter();
            let leading =
                ranking(leading.map(|at| (self.input_name(at), all.integrated_gradients_size[at])).collect());
            facts.push((
                "Leading inputs",
                format!("{leading}, by integrated gradients (gap {:.1}%)", 100.0 * all.gap),
            ));
        }
        facts
    }

    /// A short table of the weight layers: its headings, and a row of rounded figures after each layer's name.
    pub fn layers(&self) -> (&'static [&'static str], Vec<Vec<String>>) {
        let headings = &["layer", "‖X*‖", "σ max", "σ min", "F-defect", "dead", "saturated"];
        let row = |layer: &LayerAudit| {
            let sizes = [
                Some(layer.gradient_norm),
                layer.largest_singular_value,
                layer.smallest_singular_value,
                layer.f_symmetry_defect,
            ];
            let shares = [layer.dead_share, layer.saturated_share]
                .map(|share| Some(format!("{:.0}%", 100.0 * share?)));
            let cells = sizes.map(|size| size.map(number)).into_iter().chain(shares);
            std::iter::once(layer.name.clone())
                .chain(cells.map(|cell| cell.unwrap_or("–".to_owned())))
                .collect()
        };
        (headings, self.audit.layers.iter().map(row).collect())
    }
}

fn number(value: f64) -> String {
    if value == 0.0 || (1e-3..1e4).contains(&value) { text::figure(value) } else { format!("{value:.2e}") }
}
