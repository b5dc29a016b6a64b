//! What a saved model remembers of its data: the loss, the names of columns and classes, and
//! how images are prepared.
//! It is one entry of the ONNX file's metadata, as JSON with a version.

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::preparation::Preparation;
use super::rules::Rules;
use super::tables::features::Feature;
use super::versioned;
use crate::model::Model;
use crate::system::loss::Loss;

pub(crate) const KEY: &str = "nilgrad.data";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Schema {
    /// The loss's name, which says how to read the outputs.
    pub loss: Option<String>,
    /// Where the inputs were a table: its columns, in the order that the model takes them.
    pub columns: Option<Vec<String>>,
    /// Where the targets were columns of a table: their names.
    pub targets: Option<Vec<String>>,
    /// Where the targets were names of classes: the name for each class number.
    pub classes: Option<Vec<String>>,
    /// Where the inputs were images.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub images: Option<Preparation>,
    /// Where the model has several outputs: the one that the loss, the targets and the classes belong to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub output: Option<String>,
    /// How each of the `columns` becomes inputs. Without this, each is a number that must be there.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub features: Option<Vec<Feature>>,
    /// Whether the names of the `classes` are the whole numbers that the labels had.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub numbered: bool,
    /// By which tables and images become this model's inputs.
    #[serde(skip)]
    pub rules: Rules,
    /// For a model that is still to be built: the longest side that images should get.
    #[serde(skip)]
    pub longest_side: Option<usize>,
    /// What the graph says, where there is one already: the names of the inputs, the main one first, and of the
    /// outputs; the shape of the main input's row, unless that is open; and the number of classes.
    #[serde(skip)]
    pub inputs: Vec<String>,
    #[serde(skip)]
    pub outputs: Vec<String>,
    #[serde(skip)]
    pub input_shape: Option<Vec<usize>>,
    #[serde(skip)]
    pub class_count: Option<usize>,
}

impl Schema {
    /// The model's entry. For a model that has none, only its shapes are known.
    pub(crate) fn of(model: &Model) -> Result<Self> {
        let summary = model.summary();
        let is_open = model.input_is_open();
        let read = |text| {
            let (mut schema, rules): (Self, _) = versioned::read(text)?;
            // An entry that needed nothing of version 2 was written as version 1.
            schema.rules = rules.max(Rules::Two);
            if schema.output.as_ref().is_some_and(|name| *name != summary.output.name) {
                schema = schema.of_inputs();
            }
            if schema.columns.is_some() && !is_open {
                let inputs: usize = model.input_shape().iter().product();
                let named = schema.input_names().map_or(0, |names| names.len());
                ensure!(named == inputs, "it names {named} columns for {inputs} inputs");
            }
            let counts =
                schema.features.as_ref().map(|all| [Some(all.len()), schema.columns.as_ref().map(Vec::len)]);
            ensure!(counts.is_none_or(|[a, b]| a == b), "its features are not those of its columns");
            if let Some(classes) = &schema.classes {
                let count = class_count(model);
                ensure!(classes.len() == count, "it names {} classes, but there are {count}", classes.len());
            }
            Ok(schema)
        };
        let schema = model.metadata(KEY).map_or(Ok(Self::default()), read);
        let schema = schema.with_context(|| format!("the model's metadata entry {KEY}"))?;
        let mut inputs = Vec::from_iter(summary.inputs.into_iter().map(|input| input.name));
        inputs.sort_by_key(|name| name != model.input_name());
        Ok(Self {
            inputs,
            outputs: summary.outputs.into_iter().map(|output| output.name).collect(),
            input_shape: (!is_open).then(|| model.input_shape().to_vec()),
            class_count: Some(class_count(model)),
            ..schema
        })
    }

    /// What still holds once the last layer is replaced.
    pub(crate) fn of_inputs(self) -> Self {
        Self { loss: None, targets: None, classes: None, numbered: false, class_count: None, ..self }
    }

    pub(crate) fn store_in(&self, model: &mut Model) -> Result<()> {
        let output = model.has_several_outputs().then(|| model.summary().output.name);
        model.set_metadata(KEY, versioned::write(&Self { output, ..self.clone() }, self.rules)?);
        Ok(())
    }

    /// A name for each input that the columns become.
    pub(crate) fn input_names(&self) -> Option<Vec<String>> {
        let (columns, Some(features)) = (self.columns.as_ref()?, &self.features) else {
            return self.columns.clone();
        };
        Some(
            columns
                .iter()
                .zip(features)
                .flat_map(|(column, feature)| feature.inputs(column))
                .map(|(name, _)| name)
                .collect(),
        )
    }

    pub(crate) fn loss(&self) -> Option<Loss> {
        self.loss.as_ref()?.parse().ok()
    }
}

/// The classes that a model can tell apart. One logit stands for two.
pub(crate) fn class_count(model: &Model) -> usize {
    model.output_shape().first().map_or(2, |&logits| logits.max(2))
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION_1: &str = r#"{"version":1,"loss":"cross-entropy","columns":["mass","legs"],"targets":["kind"],"classes":["bird","cat","dog"]}"#;

    fn saved_again(entry: &str) -> String {
        format!(r#"{{"version":3,"rules":2,{}"#, entry.split_once(',').unwrap().1)
    }

    fn model_with(entry: &str) -> Model {
        let mut b = crate::model::builder::Builder::new(0);
        let x = b.input("x", &[2]);
        let y = b.linear("fc", x, 3);
        let mut model = b.finish(y).unwrap();
        model.set_metadata(KEY, entry);
        model
    }

    #[test]
    fn version_1_is_read_and_saved_with_its_rules() {
        let schema = Schema::of(&model_with(VERSION_1)).unwrap();
        assert_eq!(schema.loss(), Some(Loss::CrossEntropy));
        assert_eq!(schema.columns.as_ref().unwrap(), &["mass", "legs"]);
        assert_eq!(schema.classes.as_ref().unwrap(), &["bird", "cat", "dog"]);
        let mut model = model_with("");
        schema.store_in(&mut model).unwrap();
        assert_eq!(model.metadata(KEY), Some(&*saved_again(VERSION_1)));
    }

    #[test]
    fn version_1_with_images_is_read_and_saved_with_its_rules() {
        let entry =
            VERSION_1.replace('}', r#","images":{"fit":"stretch","mean":[0.5],"std":[0.25,0.5,1.0]}}"#);
        let schema = Schema::of(&model_with(&entry)).unwrap();
        assert_eq!(schema.images.as_ref().unwrap().std, [0.25, 0.5, 1.0]);
        let mut model = model_with("");
        schema.store_in(&mut model).unwrap();
        assert_eq!(model.metadata(KEY), Some(&*saved_again(&entry)));
    }

    #[test]
    fn version_2_is_read_and_saved_with_its_rules() {
        let entry = r#"{"version":2,"loss":"cross-entropy","columns":["mass","coat"],"targets":["kind"],"classes":["-1","1","7"],"features":[{"kind":"number","fill":2.5},{"kind":"category","names":["fur"],"fill":"fur"}],"numbered":true}"#;
        let schema = Schema::of(&model_with(entry)).unwrap();
        assert_eq!(schema.input_names().unwrap(), ["mass", "coat=fur"]);
        let mut model = model_with("");
        schema.store_in(&mut model).unwrap();
        assert_eq!(model.metadata(KEY), Some(&*saved_again(entry)));
    }

    #[test]
    fn an_entry_that_is_newer_or_does_not_fit_the_model_is_refused() {
        for (old, new, cause) in [
            (":1,", ":4,", "version 4"),
            ("\"mass\",", "", "1 columns for 2 inputs"),
            ("\"bird\",", "", "2 classes, but there are 3"),
            ("]}", "", "damaged"),
        ] {
            let error = Schema::of(&model_with(&VERSION_1.replace(old, new))).unwrap_err();
            assert!(format!("{error:#}").contains(cause), "{error:#}");
        }
    }
}
