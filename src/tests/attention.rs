//! Attention in one kernel, and the scores that a mask lets it leave out.

use super::case::{Case, DOUBLE, SINGLE};
use super::net::Net;
use super::{gpu, target};
use crate::backend::cpu::Agenda;
use crate::backend::plan::{KernelFamily, Target};
use crate::graph::{Graph, NodeId, Op, Output};
use crate::model::onnx::tidy::tidy;
use crate::program::attending::Band;
use crate::program::recompute::Activations;
use crate::{AdapterClass, Array, Device, Loss, Mode};

/// From the raw scores to those of the softmax. It also gets the layer's input.
type Masking = fn(&mut Net, NodeId, NodeId) -> NodeId;

fn constant(net: &mut Net, shape: &[usize], value: impl Fn(usize) -> f32) -> NodeId {
    net.op(Op::Constant(Array::from_fn(shape, value)), &[])
}

/// Each key's place less its query's.
fn offsets(net: &mut Net, scores: NodeId) -> NodeId {
    let [.., queries, keys] = net.shape(scores)[..] else { unreachable!() };
    let places = [[1, keys], [queries, 1]].map(|shape| constant(net, &shape, |at| at as f32));
    net.apply("Sub", &places)
}

fn is_at_most(net: &mut Net, x: NodeId, bound: f32) -> NodeId {
    let bound = constant(net, &[], |_| bound);
    net.apply("LessOrEqual", &[x, bound])
}

fn filled(net: &mut Net, is_open: NodeId, scores: NodeId, value: f32) -> NodeId {
    let value = constant(net, &[], |_| value);
    net.apply("Where", &[is_open, scores, value])
}

fn unmasked(_: &mut Net, scores: NodeId, _: NodeId) -> NodeId {
    scores
}

fn causal(net: &mut Net, scores: NodeId, _: NodeId) -> NodeId {
    let offsets = offsets(net, scores);
    let is_open = is_at_most(net, offsets, 0.0);
    filled(net, is_open, scores, f32::NEG_INFINITY)
}

/// A stored mask of the lowest number, with a window of 40 keys.
fn sliding(net: &mut Net, scores: NodeId, _: NodeId) -> NodeId {
    let len = net.width(scores);
    let is_open = |at: usize| (0..40).contains(&(at / len).wrapping_sub(at % len));
    let mask = constant(net, &[len, len], |at| if is_open(at) { 0.0 } else { f32::MIN });
    net.apply("Add", &[scores, mask])
}

/// Causal, and about half of the keys are padding, by the input. So some queries may attend to nothing.
fn padded_with(net: &mut Net, scores: NodeId, x: NodeId, shut: f32) -> NodeId {
    let first_features = net.slice(x, 2, 0, 1, 1);
    let by_key = net.op(Op::Reshape(vec![1, 1, 1, net.width(scores)]), &[first_features]);
    let offsets = offsets(net, scores);
    let conditions = [offsets, by_key].map(|x| is_at_most(net, x, 0.0));
    let is_open = net.apply("And", &conditions);
    filled(net, is_open, scores, shut)
}

fn padded(net: &mut Net, scores: NodeId, x: NodeId) -> NodeId {
    padded_with(net, scores, x, f32::NEG_INFINITY)
}

fn capped_and_biased(net: &mut Net, scores: NodeId, x: NodeId) -> NodeId {
    let capped = net.apply("Tanh", &[scores]);
    let bias = net.weight(&net.shape(scores)[2..]);
    let biased = net.apply("Add", &[capped, bias]);
    causal(net, biased, x)
}

struct Layers {
    depth: usize,
    queries: usize,
    keys: usize,
    features: usize,
    masking: Masking,
    dropout: f64,
    /// The query heads that share each head of keys and values.
    group: usize,
}

impl Layers {
    const HEADS: usize = 2;

    fn new(len: usize, features: usize, masking: Masking) -> Self {
        Self { depth: 1, queries: len, keys: len, features, masking, dropout: 0.0, group: 1 }
    }

    fn layer(&self, net: &mut Net, x: NodeId, number: usize) -> NodeId {
        let all_heads = Self::HEADS * self.group;
        let mut heads = |name: &str, len: usize, count: usize| {
            let tokens = net.slice(x, 1, 0, 1, len);
            let weight = super::net::uniform(&mut net.random, &[8, count * self.features], 0.8);
            let weight = net.parameter(&format!("{name}{number}"), weight);
            let all = net.op(Op::MatMul, &[tokens, weight]);
            let split = net.op(Op::Reshape(vec![1, len, count, self.features]), &[all]);
            let by_head = net.op(Op::Transpose(vec![0, 2, 1, 3]), &[split]);
            if count == all_heads {
                return by_head;
            }
            let single = net.op(Op::Reshape(vec![1, count, 1, len, self.features]), &[by_head]);
            let repeated = net.op(Op::Expand(vec![1, count, self.group, len, self.features]), &[single]);
            net.op(Op::Reshape(vec![1, all_heads, len, self.features]), &[repeated])
        };
        let queries = heads("queries", self.queries, all_heads);
        let keys = heads("keys", self.keys, Self::HEADS);
        let values = heads("values", self.keys, Self::HEADS);
        let factors = [net.apply("Neg", &[queries]), net.op(Op::Transpose(vec![0, 1, 3, 2]), &[keys])];
        let raw = net.op(Op::MatMul, &factors);
        let scale = constant(net, &[], |_| (self.features as f32).sqrt().recip());
        let scaled = net.apply("Mul", &[raw, scale]);
        let masked = (self.masking)(net, scaled, x);
        let mut weights = net.op(Op::Softmax(3), &[masked]);
        let is_empty = net.apply("IsNaN", &[weights]);
        let zero = constant(net, &[], |_| 0.0);
        weights = net.apply("Where", &[is_empty, zero, weights]);
        if self.dropout > 0.0 {
            weights = net.op(Op::Dropout { ratio: self.dropout, stream: number, per_row: true }, &[weights]);
        }
        let mixed = net.op(Op::MatMul, &[weights, values]);
        let turned = net.op(Op::Transpose(vec![0, 2, 1, 3]), &[mixed]);
        let joined = net.op(Op::Reshape(vec![1, self.queries, all_heads * self.features]), &[turned]);
        net.linear(&format!("out{number}"), joined, 8)
    }

    /// As it is spelled out, and as the importer leaves it.
    fn cases(&self, name: &str) -> [Case; 2] {
        let (mut net, x) = Net::new(0, &[1, self.queries.max(self.keys), 8]);
        let y = (0..self.depth).fold(x, |x, number| self.layer(&mut net, x, number));
        net.graph.outputs = vec![Output { name: "output".to_owned(), node: y }];
        let tidied = tidy(&net.graph, &[]).unwrap();
        let mut spelled = net.case(name, y, Loss::Mse, 2);
        spelled.options.kernels_for = Some(AdapterClass::Discrete);
        spelled.options.mode = if self.dropout > 0.0 { Mode::Train } else { Mode::Eval };
        [spelled.clone(), Case { graph: tidied.into(), ..spelled }]
    }
}

fn pairs() -> [[Case; 2]; 7] {
    [
        Layers { queries: 33, ..Layers::new(101, 7, unmasked) }.cases("odd sizes"),
        Layers::new(64, 132, causal).cases("a wide head"),
        Layers::new(200, 16, sliding).cases("a window"),
        Layers { dropout: 0.3, ..Layers::new(132, 8, padded) }.cases("padding and dropout"),
        Layers::new(70, 8, capped_and_biased).cases("a cap and a learned bias"),
        Layers { group: 3, dropout: 0.1, ..Layers::new(136, 8, padded) }.cases("shared heads"),
        Layers { dropout: 0.2, ..Layers::new(40, 12, capped_and_biased) }
            .cases("few keys, whose weights are kept"),
    ]
}

pub fn cases() -> impl Iterator<Item = Case> {
    pairs().into_iter().map(|[_, case]| case)
}

/// With more keys than the CPU path takes at a time.
pub fn long_cases() -> [Case; 3] {
    let of = |layers: Layers, name: &str| layers.cases(name)[1].clone();
    [
        of(Layers { queries: 70, ..Layers::new(1061, 19, unmasked) }, "few queries and many keys"),
        of(Layers::new(600, 4, sliding), "a window on a long text"),
        of(Layers { dropout: 0.2, ..Layers::new(530, 4, padded) }, "a long text with padding and dropout"),
    ]
}

/// A causal layer.
pub fn decoder(len: usize) -> Case {
    Layers::new(len, 8, causal).cases("a decoder")[1].clone()
}

fn band_of(graph: &Graph) -> Band {
    let band = |node: &crate::graph::Node| {
        if let Op::Attention(layout) = &node.op { Some(layout.band) } else { None }
    };
    graph.nodes.iter().find_map(band).expect("the importer has found attention")
}

#[test]
fn both_forms_give_the_gradients_of_the_spelled_out_one() {
    for [spelled, case] in pairs() {
        let exact = spelled.exact();
        case.exact().assert_close(&exact, DOUBLE, &case.name);
        case.on(&Device::cpu()).assert_close(&exact, SINGLE, &case.name);

        let mut solver = case.solver(gpu());
        let plan = &solver.variants.current().executable.player().unwrap().plan;
        assert!(plan.families.contains(&KernelFamily::Attention), "{}", case.name);
        let first = case.run(&mut solver);
        first.assert_close(&exact, SINGLE, &case.name);
        assert_eq!(f64::from(solver.repeat().unwrap()), first.get("loss")[0]);
    }
}

#[test]
fn the_cpu_path_keeps_scores_to_itself_unless_the_plain_way_is_less_work() {
    let is_shortened = |case: &Case| Agenda::shortened(&case.program().1, 2).is_some();
    let plain = Vec::from_iter(cases().filter(|case| !is_shortened(case)).map(|case| case.name));
    assert_eq!(plain, ["a wide head", "a cap and a learned bias", "few keys, whose weights are kept"]);
    assert!(long_cases().iter().all(is_shortened));
}

#[test]
fn each_of_the_three_gradients_is_right_without_the_others() {
    for pattern in ["queries*", "keys*", "values*"] {
        let case = decoder(130).with(|options| {
            options.parameters = vec![pattern.to_owned()];
            options.input_gradient = false;
        });
        case.assert_devices_match_f64();
    }
}

#[test]
fn the_values_gradient_alone_is_right_when_activations_are_formed_again() {
    let [_, case] = Layers { depth: 4, ..Layers::new(48, 4, causal) }.cases("");
    let case = case.with(|options| {
        options.parameters = vec!["values*".to_owned()];
        options.input_gradient = false;
    });
    let exact = case.exact();
    let program = case.program().1.with_shortcuts(|_| true).unwrap();
    let activations = Activations::of(&program, 2);
    for cuts in activations.ladder() {
        let shorter = activations.cut(&cuts, 2).0;
        let instrs = Vec::from_iter(shorter.phases.iter().flatten());
        assert!(instrs.windows(2).all(|pair| !pair[0].is_statistics() || pair[1].attends_with(pair[0])));
    }
    for device in super::devices() {
        let results = case.with(|options| options.checkpointing = true).on(&device);
        results.assert_close(&exact, SINGLE, &device.info().to_string());
    }
}

#[test]
fn a_mask_that_follows_from_places_and_padding_is_never_stored() {
    for masking in [causal as Masking, padded] {
        let [_, case] = Layers::new(300, 8, masking).cases("");
        let program = case.program().1.with_shortcuts(|_| true).unwrap();
        let largest = program.phases.iter().flatten().map(|instr| program.tensors[instr.out].size.len).max();
        assert!(largest < Some(300 * 300), "{largest:?}");
    }
}

#[test]
fn heads_that_several_share_are_not_repeated() {
    let [spelled, case] = Layers { group: 3, ..Layers::new(64, 8, causal) }.cases("");
    let repeats =
        |case: &Case| case.graph.nodes.iter().filter(|node| matches!(node.op, Op::Expand(_))).count();
    assert_eq!([repeats(&spelled), repeats(&case)], [2, 0]);
}

#[test]
fn a_mask_narrows_the_band_only_where_that_changes_no_weight() {
    let band = |masking| band_of(&Layers::new(300, 4, masking).cases("")[1].graph);
    assert_eq!(band(unmasked), Band(-4, 4));
    assert_eq!([band(causal), band(padded), band(capped_and_biased)], [Band(-4, 0); 3]);
    assert_eq!(band(sliding), Band(-1, 0));
    // A query whose keys are all padding spreads its weight over the later ones too.
    assert_eq!(band(|net, scores, x| padded_with(net, scores, x, f32::MIN)), Band(-4, 4));
    assert_eq!(band(|net, scores, x| padded_with(net, scores, x, -1e4)), Band(-4, 4));
}

#[test]
fn a_decoder_has_as_many_dispatches_at_any_length_and_as_many_kernels_at_any_depth() {
    let plan = |len, depth, class| {
        let [_, case] = Layers { depth, ..Layers::new(len, 64, causal) }.cases("");
        case.with(|options| options.kernels_for = Some(class)).plan(Target::plain(class))
    };
    let [short, long] =
        [256, 2048].map(|len| plan(len, 3, AdapterClass::Discrete).phases.iter().flatten().count());
    assert!(long as f64 <= 1.15 * short as f64, "{short} and {long}");
    for class in [AdapterClass::Discrete, AdapterClass::Software] {
        let [shallow, deep] = [4, 8].map(|depth| plan(256, depth, class));
        assert_eq!(deep.families.contains(&KernelFamily::Attention), class == AdapterClass::Discrete);
        assert!(deep.modules.len() <= shallow.modules.len());
    }
    assert!(4 * plan(2048, 3, AdapterClass::Discrete).elements() < 100 << 20);
}

#[test]
fn causal_attention_does_less_than_three_quarters_of_the_work() {
    let [all, masked] = [unmasked as Masking, causal].map(|masking| {
        let [_, case] = Layers::new(256, 64, masking).cases("");
        let on_gpu: f64 = case
            .plan(target(AdapterClass::Discrete))
            .phases
            .iter()
            .flatten()
            .map(|dispatch| dispatch.flops)
            .sum();
        let program = case.program().1;
        [on_gpu, (0..program.phases.len()).map(|phase| program.flops(phase, 2)).sum()]
    });
    assert!(masked[0] < 0.75 * all[0] && masked[1] < 0.75 * all[1], "{masked:?} of {all:?}");
}
