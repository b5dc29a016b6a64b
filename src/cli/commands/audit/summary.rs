//! An audit in a screenful of text.

use nilgrad::{Audit, LayerAudit};

use super::Inputs;
use crate::report::Report;
use crate::text::{self, Align, counted};

/// The most lines for the table of layers.
const TABLE_LINES: usize = 14;
/// How many layers and inputs the rankings name.
const RANKED: usize = 3;

pub fn write(report: &mut Report, audit: &Audit, inputs: &Inputs) {
    report.line(if audit.findings.is_empty() { "\nFindings: none" } else { "\nFindings:" });
    for finding in &audit.findings {
        report.lines([format!("  ! {}", finding.message), format!("    {}", finding.remedy)]);
    }
    report.line("");
    report.lines(facts(audit, inputs).iter().map(|(name, fact)| format!("{:<17}{fact}", format!("{name}:"))));
    if !audit.layers.is_empty() {
        report.line("");
        report.lines(text::abridged(layers(&audit.layers), TABLE_LINES));
    }
}

/// The main figures as sentences, each with a heading.
pub fn facts(audit: &Audit, inputs: &Inputs) -> Vec<(&'static str, String)> {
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
    let ranking = |entries: Vec<(String, f64)>| {
        Vec::from_iter(entries.iter().map(|(name, value)| format!("{name} ({})", number(*value)))).join(", ")
    };
    if !audit.critical_layers.is_empty() {
        let critical = audit.critical_layers.iter().take(RANKED).map(|&at| &audit.layers[at]);
        let critical = ranking(critical.map(|layer| (layer.name.clone(), layer.sensitivity)).collect());
        facts.push(("Critical layers", format!("{critical}, by ‖X*‖·‖Z‖")));
    }
    if let Some(all) = &audit.attributions {
        let leading = Inputs::leading(audit, RANKED).into_iter();
        let leading =
            ranking(leading.map(|at| (inputs.name(at), all.integrated_gradients_size[at])).collect());
        facts.push((
            "Leading inputs",
            format!("{leading}, by integrated gradients (gap {:.1}%)", 100.0 * all.gap),
        ));
    }
    facts
}

fn layers(layers: &[LayerAudit]) -> Vec<String> {
    let figures =
        ["‖X*‖", "σ max", "σ min", "F-defect", "dead", "saturated"].map(|name| (name, Align::Right));
    let row = |layer: &LayerAudit| {
        let sizes = [
            Some(layer.gradient_norm),
            layer.largest_singular_value,
            layer.smallest_singular_value,
            layer.f_symmetry_defect,
        ];
        let shares =
            [layer.dead_share, layer.saturated_share].map(|share| Some(format!("{:.0}%", 100.0 * share?)));
        let cells = sizes.map(|size| size.map(number)).into_iter().chain(shares);
        std::iter::once(layer.name.clone()).chain(cells.map(|cell| cell.unwrap_or("–".to_owned()))).collect()
    };
    text::table(&[&[("layer", Align::Left)], &figures[..]].concat(), layers.iter().map(row))
}

fn number(value: f64) -> String {
    if value == 0.0 || (1e-3..1e4).contains(&value) { text::figure(value) } else { format!("{value:.2e}") }
}
