//! Gradients that are added up over several batches, and settings by name.

use nilgrad::{Builder, Device, HashGrid, Keywords, Loss, NormalLoss, Optimizer, Options, Trainer, Training};

use crate::harness::*;

#[test]
fn accumulated_batches_give_the_step_of_all_their_rows() {
    let model = mlp(0, &[3, 8, 2]);
    let x = uniform(1, &[19, 3]);
    let y = uniform(2, &[19, 2]);
    let rows = Vec::from_iter(0..19);
    let mut training = Training::new(Optimizer::Sgd, 0.5);
    let mut whole = Trainer::new(&Device::cpu(), &model, &Options::new(Loss::Mse, 19), &training).unwrap();
    let refusal = whole.accumulate(&x, &y).unwrap_err().to_string();
    assert!(refusal.contains("the setting accumulate"), "{refusal}");
    (0..2).for_each(|_| whole.step(&x, &y).unwrap());
    let want = whole.evaluate(&x, &y).unwrap().loss;

    training.accumulate = true;
    for device in devices() {
        let mut trainer = Trainer::new(&device, &model, &Options::new(Loss::Mse, 8), &training).unwrap();
        trainer.load_data(&x, &y).unwrap();
        for _ in 0..2 {
            trainer
                .accumulate(x.select_rows(&rows[..8]).unwrap(), y.select_rows(&rows[..8]).unwrap())
                .unwrap();
            trainer.accumulate_on(&rows[8..16]).unwrap();
            trainer.step_on(&rows[16..]).unwrap();
        }
        let progress = trainer.progress().unwrap();
        assert_eq!((progress.steps, progress.rows), (2, 38));
        assert!((trainer.evaluate(&x, &y).unwrap().loss - want).abs() < 1e-5 * want);
    }
}

#[test]
fn a_trainer_says_which_faster_way_it_cannot_take() {
    let mut training = Training::new(Optimizer::Adam, 0.1);
    training.sparse = true;
    let fallbacks = |training: &Training| {
        let mut b = Builder::new(0);
        let place = b.input("place", &[2]);
        let features = b.hash_grid("grid", place, &HashGrid::new(16));
        let trainer =
            Trainer::new(&Device::cpu(), &b.finish(features).unwrap(), &Options::new(Loss::Mse, 4), training);
        trainer.unwrap().statistics().fallbacks
    };
    assert!(fallbacks(&training).is_empty());
    training.accumulate = true;
    assert_eq!(
        fallbacks(&training),
        ["the sparse update passes over whole tables, since gradients are added up over several batches"]
    );
}

#[test]
fn keywords_set_the_fields_of_their_names_and_nothing_else_is_accepted() {
    let read = |more: &str| {
        Keywords::new(&format!(r#"{{"batch": 4, "optimizer": "adamw", "lr": 0.5, {more}}}"#))?
            .options_and_training()
    };
    let (options, training) =
        read(r#""loss": "l1", "terms": 2, "eikonal": 1, "mode": null, "groups": [{"pattern": "a"}]"#)
            .unwrap();
    assert_eq!((options.loss, options.batch, options.terms), (Loss::L1, 4, Some(2)));
    assert_eq!(options.normal_loss, Some(NormalLoss::Eikonal(1.0)));
    assert_eq!(
        (training.learning_rate, training.weight_decay, training.groups[0].rate_factor),
        (0.5, 0.01, 1.0)
    );
    for (wrong, cause) in [
        (r#""term": 2"#, "unknown field `term`"),
        (r#""terms": -1"#, "the setting `terms`"),
        (r#""schedule": "fast""#, "`neumann` or `substitution`"),
        (r#""momentum": 0.5"#, "momentum goes with sgd"),
    ] {
        let error = read(wrong).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}
