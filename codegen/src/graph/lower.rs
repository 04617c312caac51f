//! Lowers a model's blocks to ops, one for each thing that they do.

use plimsoll_dsl::model::{self, Ffn, Grouped, Keys, Latent, Layer, Model, Routing};
use plimsoll_dsl::plan::{Target, WeightFormat};
use plimsoll_dsl::tensors::Tensor;
use plimsoll_ir::*;

use super::rope::rotation;

/// `model` at `target`'s precision and weight format, before fusion. Both backends can run it.
pub fn unfused(model: &Model, target: &Target) -> Graph {
    let (values, ops, stores) = Default::default();
    let narrow = target.precision.element();
    let mut lowering = Lowering { model, target, narrow, values, selection: None, ops, stores };
    lowering.value("residual", model.hidden.into(), Element::F32);
    let mut kinds: Vec<&Layer> = Vec::new();
    let mut kind_of = |layer| {
        kinds.iter().position(|kind| *kind == layer).unwrap_or_else(|| {
            kinds.push(layer);
            kinds.len() - 1
        })
    };
    let layers = model.layers.iter().map(&mut kind_of).collect();
    let blocks = kinds.into_iter().map(|layer| lowering.layer(layer)).collect();
    let table = |tensor| lowering.matrix(tensor, model.vocab.into(), model.hidden.into());
    Graph {
        precision: target.precision,
        selection: lowering.selection,
        embedding: table(Tensor::Embedding),
        blocks,
        layers,
        final_norm: lowering.norm(Tensor::FinalNorm, model.hidden.into(), model.norm_eps),
        head: table(if model.tied_head { Tensor::Embedding } else { Tensor::Head }),
        values: lowering.values,
    }
}

struct Lowering<'a> {
    model: &'a Model,
    target: &'a Target,
    /// The precision's element.
    narrow: Element,
    values: Vec<Value>,
    selection: Option<ValueId>,
    /// Those of the layer that is being lowered.
    ops: Vec<Op>,
    stores: Vec<Store>,
}

impl Lowering<'_> {
    fn layer(&mut self, layer: &Layer) -> Block {
        let input =
            self.normalise(self.whole(RESIDUAL), Tensor::AttentionNorm, self.model.norm_eps);
        match &layer.attention {
            model::Attention::Grouped(grouped) => self.grouped(grouped, input),
            model::Attention::Latent(latent) => self.latent(latent, input),
        }
        let input = self.normalise(self.whole(RESIDUAL), Tensor::FfnNorm, self.model.norm_eps);
        match layer.ffn {
            Ffn::Gated { activation, width } => {
                self.gated(input, activation, [Tensor::Gate, Tensor::Up, Tensor::Down], width)
            }
            Ffn::Experts(experts) => self.experts(experts, input),
        }
        Block { ops: std::mem::take(&mut self.ops), stores: std::mem::take(&mut self.stores) }
    }

    fn grouped(&mut self, block: &Grouped, input: ValueId) {
        let [heads, kv_heads, dim] = [block.heads, block.kv_heads, block.head_dim].map(u64::from);
        // A window that the context never fills keeps all.
        let keep = block.sliding_window.filter(|&rows| rows < self.target.context.0);
        let keep = keep.map_or(Keep::All, Keep::Last);
        let [keys, values] = [(); 2].map(|()| self.store(kv_heads, dim, keep));
        let parts = [(Tensor::Query, heads), (Tensor::Key, kv_heads), (Tensor::Value, kv_heads)]
            .map(|(tensor, count)| self.projection(input, tensor, count * dim, block.qkv_bias));
        let norms = block.qk_norm.then(|| {
            [Tensor::QueryNorm, Tensor::KeyNorm]
                .map(|gain| self.norm(gain, dim, self.model.norm_eps))
        });
        let rotation = rotation(&block.rope, block.head_dim);
        let query = self.value("query", heads * dim, self.narrow);
        let epilogue = Epilogue::Qkv(Qkv { heads, norms, rotation, query, keys, values });
        self.ops.push(Op::Linear(Linear {
            input: self.input(input),
            parts: parts.into(),
            epilogue,
        }));
        let (out, scale) = (self.value("attended", heads * dim, self.narrow), scale(dim));
        let selection = None;
        let op = Attention { heads, keys, values, value_dim: dim, scale, query, selection, out };
        self.ops.push(Op::Attention(op));
        self.add_to_residual(out, Tensor::Output, block.output_bias);
    }

    fn latent(&mut self, block: &Latent, input: ValueId) {
        let [heads, kv_rank, nope_dim, rope_dim, value_dim] =
            [block.heads, block.kv_rank, block.nope_dim, block.rope_dim, block.value_dim]
                .map(u64::from);
        let shape = LatentHeads { heads, kv_rank, nope_dim, rope_dim, value_dim };
        let rotation = rotation(&block.rope, block.rope_dim);
        let indexer = match block.keys {
            Keys::Indexed(indexer) => Some(indexer),
            Keys::All | Keys::Shared => None,
        };

        // Projections of one input come together, so that they fuse; the ragged one comes last.
        let query_latent = self.project(input, Tensor::QueryDown, block.q_rank.into(), false);
        let row = self.project(input, Tensor::KvDown, kv_rank + rope_dim, false);
        let indexer = indexer.map(|indexer| {
            let key = self.project(input, Tensor::IndexKey, indexer.head_dim.into(), false);
            (indexer, key, self.project(input, Tensor::IndexWeights, indexer.heads.into(), false))
        });
        let query_latent = self.normalise(query_latent, Tensor::QueryLatentNorm, block.norm_eps);
        let query =
            self.project(query_latent, Tensor::QueryUp, heads * (nope_dim + rope_dim), false);

        let store = self.store(1, kv_rank + rope_dim, Keep::All);
        self.ops.push(Op::Write(Write {
            input: row,
            norm: self.norm(Tensor::KvLatentNorm, kv_rank, block.norm_eps),
            bias: None,
            turned: kv_rank,
            rotation: rotation.clone(),
            store,
        }));
        if let Some((indexer, key, weights)) = indexer {
            self.select(&indexer, &rotation, query_latent, key, weights);
        }

        let kv_up = self.matrix(Tensor::KvUp, heads * (nope_dim + value_dim), kv_rank);
        let out = self.value("absorbed", heads * (kv_rank + rope_dim), self.narrow);
        self.ops.push(Op::Absorb(Absorb { shape, query, kv_up: kv_up.clone(), rotation, out }));
        let attended = self.value("attended", heads * kv_rank, self.narrow);
        self.ops.push(Op::Attention(Attention {
            heads,
            keys: store,
            values: store,
            value_dim: kv_rank,
            scale: scale(nope_dim + rope_dim),
            query: out,
            selection: self.selection.filter(|_| block.keys != Keys::All),
            out: attended,
        }));
        let out = self.value("expanded", heads * value_dim, self.narrow);
        self.ops.push(Op::Expand(Expand { shape, input: attended, kv_up, out }));
        self.add_to_residual(out, Tensor::Output, false);
    }

    fn select(
        &mut self,
        indexer: &model::Indexer,
        rotation: &Rotation,
        query_latent: ValueId,
        key: View,
        weights: View,
    ) {
        let rotation = Rotation { pairing: indexer.pairing, ..rotation.clone() };
        let query =
            self.project(query_latent, Tensor::IndexQuery, weights.width * key.width, false);
        let store = self.store(1, key.width, Keep::All);
        self.ops.push(Op::Write(Write {
            input: key,
            norm: self.norm(Tensor::IndexKeyNorm, key.width, indexer.norm_eps),
            bias: Some(self.vector(Tensor::IndexKeyNorm, "bias", key.width)),
            turned: 0,
            rotation: rotation.clone(),
            store,
        }));
        let top_k = indexer.top_k.into();
        let out = self.selection.unwrap_or_else(|| self.value("selection", top_k, Element::U32));
        self.selection = Some(out);
        self.ops.push(Op::Select(Select { query, weights, rotation, keys: store, out }));
    }

    fn experts(&mut self, block: model::Experts, input: ValueId) {
        let [count, active, width, hidden] =
            [block.count, block.active, block.width, self.model.hidden].map(u64::from);
        let (experts, activation) = (Experts { count, active }, Activation::Silu);
        let logits = self.project(input, Tensor::Router, count, false);
        let choices = self.value("choices", active, Element::U32);
        let weights = self.value("choice_weights", active, Element::F32);
        let bias = (block.routing == Routing::BiasedSigmoid)
            .then(|| self.vector(Tensor::Router, "e_score_correction_bias", count));
        let (normalise, scale) = (block.normalise, block.scale as f32);
        self.ops.push(Op::Route(Route {
            experts,
            logits,
            bias,
            normalise,
            scale,
            choices,
            weights,
        }));

        // So that the norm fuses, all that reads it comes before anything adds to the residual stream.
        let out = self.value("experts_gated", active * width, self.narrow);
        self.ops.push(Op::ExpertsUp(ExpertsUp {
            experts,
            input: self.input(input),
            choices,
            activation,
            gate: self.matrix(Tensor::ExpertGate, width, hidden),
            up: self.matrix(Tensor::ExpertUp, width, hidden),
            out,
        }));
        if let Some(width) = block.shared_width {
            let tensors = [Tensor::SharedGate, Tensor::SharedUp, Tensor::SharedDown];
            self.gated(input, activation, tensors, width);
        }
        let down = self.matrix(Tensor::ExpertDown, hidden, width);
        let parts = self.value("expert_parts", active * hidden, Element::F32);
        let op = ExpertsDown { experts, input: out, choices, weights, down, parts };
        self.ops.push(Op::ExpertsDown(op));
    }

    fn gated(&mut self, input: ValueId, by: Activation, [gate, up, down]: [Tensor; 3], width: u32) {
        let [gate, up] = [gate, up].map(|tensor| self.project(input, tensor, width.into(), false));
        let out = self.value("gated", width.into(), self.narrow);
        self.ops.push(Op::Map(Map { input: gate, function: Function::Gate(by, up), out }));
        self.add_to_residual(out, down, false);
    }

    fn add_to_residual(&mut self, input: ValueId, tensor: Tensor, bias: bool) {
        let input = self.project(input, tensor, self.model.hidden.into(), bias);
        self.ops.push(Op::Map(Map { input, function: Function::Copy, out: RESIDUAL }));
    }

    fn normalise(&mut self, input: View, gain: Tensor, eps: f64) -> ValueId {
        let out = self.value("normalised", input.width, self.narrow);
        let function = Function::Normalise(self.norm(gain, input.width, eps));
        self.ops.push(Op::Map(Map { input, function, out }));
        out
    }

    fn project(&mut self, input: ValueId, tensor: Tensor, rows: u64, bias: bool) -> View {
        let value = self.value(tensor.key(), rows.next_multiple_of(32), Element::F32);
        let (parts, input) = (vec![self.projection(input, tensor, rows, bias)], self.input(input));
        self.ops.push(Op::Linear(Linear { input, parts, epilogue: Epilogue::Store(value) }));
        View { value, offset: 0, width: rows }
    }

    fn projection(&self, input: ValueId, tensor: Tensor, rows: u64, bias: bool) -> Projection {
        let matrix = self.matrix(tensor, rows, self.values[input.0].width);
        Projection { matrix, bias: bias.then(|| self.vector(tensor, "bias", rows)) }
    }

    fn store(&mut self, heads: u64, dim: u64, keep: Keep) -> StoreId {
        self.stores.push(Store { heads, dim, encoding: Encoding::plain(self.narrow), keep });
        StoreId(self.stores.len() - 1)
    }

    fn value(&mut self, name: &str, width: u64, element: Element) -> ValueId {
        self.values.push(Value { name: name.into(), width, element });
        ValueId(self.values.len() - 1)
    }

    fn whole(&self, value: ValueId) -> View {
        View { value, offset: 0, width: self.values[value.0].width }
    }

    fn input(&self, value: ValueId) -> Input {
        Input { view: self.whole(value), norm: None }
    }

    fn matrix(&self, tensor: Tensor, rows: u64, columns: u64) -> Matrix {
        // A small error in these two changes which experts or keys are read, so they stay exact.
        let chooses = matches!(tensor, Tensor::Router | Tensor::IndexWeights);
        let encoding = match self.target.weights {
            WeightFormat::Int8 if !chooses => Encoding::INT8,
            WeightFormat::Stored if self.model.fp8 && tensor.is_quantised() => Encoding::FP8,
            WeightFormat::Int8 | WeightFormat::Stored => Encoding::plain(self.narrow),
        };
        let name = format!("{}.weight", self.model.tensors.stem(tensor));
        Matrix::whole(name, [rows, columns], encoding)
    }

    fn vector(&self, tensor: Tensor, ending: &str, length: u64) -> Vector {
        Vector::whole(format!("{}.{ending}", self.model.tensors.stem(tensor)), length)
    }

    fn norm(&self, gain: Tensor, length: u64, eps: f64) -> Norm {
        Norm { gain: self.vector(gain, "weight", length), eps: eps as f32 }
    }
}

/// What attention multiplies the scores of keys of this size by.
fn scale(key_dim: u64) -> f32 {
    (key_dim as f32).sqrt().recip()
}
