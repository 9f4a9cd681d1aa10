//! The table of stages against what the reference really probes.

use std::cell::RefCell;

use dsconform_checkpoint::presets::small;
use dsconform_checkpoint::{Recipe, SeededWeights};
use dsconform_reference::stage::{Owner, Part, Stage};
use dsconform_reference::{Chunk, Family, Hook, Model, Point, Probe, Result, State, Tensor};

#[derive(Default)]
struct Names(RefCell<Vec<String>>);

impl Hook for Names {
    fn value(&self, point: Point<'_>, value: Tensor) -> Result<Tensor> {
        self.0.borrow_mut().push(point.name.to_owned());
        Ok(value)
    }
}

#[test]
fn every_probed_value_is_a_stage_of_the_part_that_computes_it() {
    for family in [Family::V1, Family::V2, Family::V3, Family::V32, Family::V4, Family::V41] {
        let settings = small(family, serde_json::json!({})).unwrap();
        let model = Model {
            settings: &settings,
            weights: &SeededWeights::new(&settings, &Recipe::exposing(0)).unwrap(),
        };
        let names = Names::default();
        let probe = Probe::new(&names);
        let chunk = Chunk::at(0, &[1; 9]);
        let mut state = State::default();
        let output = model.forward(&chunk, &mut state, &probe).unwrap();
        let modules = settings.prediction_layers.len();
        model.predictions(modules, &output, &chunk.positions, &chunk.tokens, &mut state, &probe).unwrap();

        let part = |name: &String| Stage::parse(name).map(|stage| (stage.owner, stage.part)).expect(name);
        let mut parts = Vec::from_iter(names.0.borrow().iter().map(part));
        // A V4.1 layer computes what it shares under the names of its source.
        let mut reached = 0;
        parts.retain(|(owner, _)| match *owner {
            Owner::Layer(layer) => {
                reached = layer.max(reached);
                layer == reached
            }
            _ => true,
        });
        parts.dedup();
        let mut expected = vec![(Owner::Model, Part::Embedding)];
        for layer in 0..settings.layers.len() {
            expected.extend([Part::Attention, Part::FeedForward].map(|part| (Owner::Layer(layer), part)));
        }
        expected.push((Owner::Model, Part::Head));
        for depth in 0..modules {
            let all = [Part::Embedding, Part::Attention, Part::FeedForward, Part::Head];
            expected.extend(all.map(|part| (Owner::Prediction(depth), part)));
        }
        assert_eq!(parts, expected, "{}", family.name);
    }
    for name in ["layers.0.logits", "attn_out", "layers.x.out", "layers.0.layout", "layers.0.my_attn_out"] {
        assert_eq!(Stage::parse(name), None);
    }
}
