//! Lowers a model's blocks to primitive ops.

use plimsoll_dsl::model::{
    self, Attention, Experts, Ffn, Grouped, Keys, Latent, Layer, Model, Routing,
};
use plimsoll_dsl::plan::{Target, WeightFormat};
use plimsoll_dsl::tensors::Tensor;

use super::fuse::{Primitive, fuse};
use super::*;

impl Graph {
    /// The fused graph of `model` at `target`'s precision and weight format.
    pub fn new(model: &Model, target: &Target) -> Graph {
        let mut lowering = Lowering {
            model,
            format: target.weights,
            values: vec![Value {
                name: "residual",
                width: model.hidden.into(),
                element: Element::F32,
            }],
            selection: None,
            primitives: Vec::new(),
        };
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
            residual: RESIDUAL,
            selection: lowering.selection,
            embedding: table(Tensor::Embedding),
            blocks,
            layers,
            final_norm: lowering.norm(Tensor::FinalNorm, model.hidden.into(), model.norm_eps),
            head: table(if model.tied_head { Tensor::Embedding } else { Tensor::Head }),
            values: lowering.values,
        }
    }
}

const RESIDUAL: ValueId = ValueId(0);

struct Lowering<'a> {
    model: &'a Model,
    format: WeightFormat,
    values: Vec<Value>,
    selection: Option<ValueId>,
    primitives: Vec<Primitive>,
}

impl Lowering<'_> {
    fn layer(&mut self, layer: &Layer) -> Block {
        let input =
            self.normalise(self.whole(RESIDUAL), Tensor::AttentionNorm, self.model.norm_eps);
        let (cache_width, index_width) = match &layer.attention {
            Attention::Grouped(grouped) => (self.grouped(grouped, input), 0),
            Attention::Latent(latent) => self.latent(latent, input),
        };
        let input = self.normalise(self.whole(RESIDUAL), Tensor::FfnNorm, self.model.norm_eps);
        match layer.ffn {
            Ffn::SwiGlu { width } => {
                let gated = self.gate(input, [Tensor::Gate, Tensor::Up], width);
                self.add_to_residual(gated, Tensor::Down, false);
            }
            Ffn::Experts(experts) => self.experts(experts, input),
        }
        let ops = fuse(std::mem::take(&mut self.primitives), &mut self.values);
        Block { ops, cache_width, index_width }
    }

    /// Returns the width of a cache row.
    fn grouped(&mut self, block: &Grouped, input: ValueId) -> u64 {
        let (heads, kv_heads) = (u64::from(block.heads), u64::from(block.kv_heads));
        let head_dim = u64::from(block.head_dim);
        let shape = Heads { heads, kv_heads, head_dim };
        let inputs = [(Tensor::Query, heads), (Tensor::Key, kv_heads), (Tensor::Value, kv_heads)]
            .map(|(tensor, count)| self.project(input, tensor, count * head_dim, block.qkv_bias));
        let norms = block.qk_norm.then(|| {
            [Tensor::QueryNorm, Tensor::KeyNorm]
                .map(|gain| self.norm(gain, head_dim, self.model.norm_eps))
        });
        let rotation = Rotation::new(&block.rope, block.head_dim);
        let query = self.value("query", heads * head_dim, Element::Precision);
        self.finish(&inputs, Epilogue::Qkv(Qkv { shape, norms, rotation, query }));
        let out = self.value("attended", heads * head_dim, Element::Precision);
        self.push(Op::Attention { shape, scale: (head_dim as f32).sqrt().recip(), query, out });
        self.add_to_residual(out, Tensor::Output, block.output_bias);
        2 * kv_heads * head_dim
    }

    /// Returns the widths of a cache row and of an index cache row.
    fn latent(&mut self, block: &Latent, input: ValueId) -> (u64, u64) {
        let shape = LatentHeads {
            heads: block.heads.into(),
            kv_rank: block.kv_rank.into(),
            nope_dim: block.nope_dim.into(),
            rope_dim: block.rope_dim.into(),
            value_dim: block.value_dim.into(),
        };
        let LatentHeads { heads, kv_rank, nope_dim, rope_dim, value_dim } = shape;
        let rotation = Rotation::new(&block.rope, block.rope_dim);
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
        let query_latent =
            self.normalise(self.whole(query_latent), Tensor::QueryLatentNorm, block.norm_eps);
        let query =
            self.project(query_latent, Tensor::QueryUp, heads * (nope_dim + rope_dim), false);

        let norm = self.norm(Tensor::KvLatentNorm, kv_rank, block.norm_eps);
        self.push(Op::LatentStore {
            shape,
            input: self.whole(row),
            norm,
            rotation: rotation.clone(),
        });
        if let Some((indexer, key, weights)) = indexer {
            self.select(&indexer, &rotation, query_latent, key, weights);
        }

        let kv_up = self.matrix(Tensor::KvUp, heads * (nope_dim + value_dim), kv_rank);
        let absorbed = self.value("absorbed", heads * (kv_rank + rope_dim), Element::Precision);
        self.push(Op::Absorb {
            shape,
            query: self.whole(query),
            kv_up: kv_up.clone(),
            rotation,
            out: absorbed,
        });
        let attended = self.value("attended", heads * kv_rank, Element::Precision);
        self.push(Op::LatentAttention {
            shape,
            scale: ((nope_dim + rope_dim) as f32).sqrt().recip(),
            query: absorbed,
            selection: self.selection.filter(|_| block.keys != Keys::All),
            out: attended,
        });
        let out = self.value("expanded", heads * value_dim, Element::Precision);
        self.push(Op::Expand { shape, input: attended, kv_up, out });
        self.add_to_residual(out, Tensor::Output, false);
        (kv_rank + rope_dim, indexer.map_or(0, |(indexer, ..)| indexer.head_dim.into()))
    }

    fn select(
        &mut self,
        indexer: &model::Indexer,
        rotation: &Rotation,
        query_latent: ValueId,
        key: ValueId,
        weights: ValueId,
    ) {
        let (head_dim, top_k) = (u64::from(indexer.head_dim), u64::from(indexer.top_k));
        let rotation = Rotation { pairing: indexer.pairing, ..rotation.clone() };
        let query = self.project(
            query_latent,
            Tensor::IndexQuery,
            u64::from(indexer.heads) * head_dim,
            false,
        );
        self.push(Op::IndexStore {
            key: self.whole(key),
            norm: self.norm(Tensor::IndexKeyNorm, head_dim, indexer.norm_eps),
            bias: self.vector(Tensor::IndexKeyNorm, "bias", head_dim),
            rotation: rotation.clone(),
        });
        let out = self.selection.unwrap_or_else(|| self.value("selection", top_k, Element::U32));
        self.selection = Some(out);
        let (query, weights) = (self.whole(query), self.whole(weights));
        self.push(Op::Select { query, weights, head_dim, top_k, rotation, out });
    }

    fn experts(&mut self, experts: Experts, input: ValueId) {
        let (count, active) = (u64::from(experts.count), u64::from(experts.active));
        let (width, hidden) = (u64::from(experts.width), u64::from(self.model.hidden));
        let logits = self.project(input, Tensor::Router, count, false);
        let choices = self.value("choices", active, Element::U32);
        let weights = self.value("choice_weights", active, Element::F32);
        let bias = (experts.routing == Routing::BiasedSigmoid)
            .then(|| self.vector(Tensor::Router, "e_score_correction_bias", count));
        self.push(Op::Route { experts, logits: self.whole(logits), bias, choices, weights });

        // Everything that normalises the residual stream comes before anything that adds to it.
        let out = self.value("experts_gated", active * width, Element::Precision);
        self.push(Op::ExpertsUp {
            experts,
            input: Input { view: self.whole(input), norm: None },
            choices,
            gate: self.matrix(Tensor::ExpertGate, width, hidden),
            up: self.matrix(Tensor::ExpertUp, width, hidden),
            out,
        });
        if let Some(width) = experts.shared_width {
            let gated = self.gate(input, [Tensor::SharedGate, Tensor::SharedUp], width);
            self.add_to_residual(gated, Tensor::SharedDown, false);
        }
        let down = self.matrix(Tensor::ExpertDown, hidden, width);
        let parts = self.value("expert_parts", active * hidden, Element::F32);
        self.push(Op::ExpertsDown { experts, input: out, choices, weights, down, parts });
    }

    fn gate(&mut self, input: ValueId, tensors: [Tensor; 2], width: u32) -> ValueId {
        let inputs = tensors.map(|tensor| self.project(input, tensor, width.into(), false));
        let out = self.value("gated", width.into(), Element::Precision);
        self.finish(&inputs, Epilogue::SwiGlu(out));
        out
    }

    fn add_to_residual(&mut self, input: ValueId, tensor: Tensor, bias: bool) {
        let branch = self.project(input, tensor, self.model.hidden.into(), bias);
        self.finish(&[branch], Epilogue::Residual);
    }

    fn normalise(&mut self, input: View, gain: Tensor, eps: f64) -> ValueId {
        let out = self.value("normalised", input.width, Element::Precision);
        let norm = self.norm(gain, input.width, eps);
        self.primitives.push(Primitive::Normalise { input, norm, out });
        out
    }

    fn project(&mut self, input: ValueId, tensor: Tensor, rows: u64, bias: bool) -> ValueId {
        let out = self.value(tensor.key(), rows, Element::F32);
        let projection = Projection {
            matrix: self.matrix(tensor, rows, self.values[input.0].width),
            bias: bias.then(|| self.vector(tensor, "bias", rows)),
        };
        self.primitives.push(Primitive::Project { input, projection, out });
        out
    }

    fn finish(&mut self, inputs: &[ValueId], epilogue: Epilogue) {
        self.primitives.push(Primitive::Finish { inputs: inputs.to_vec(), epilogue });
    }

    fn push(&mut self, op: Op) {
        self.primitives.push(Primitive::Whole(op));
    }

    fn value(&mut self, name: &'static str, width: u64, element: Element) -> ValueId {
        self.values.push(Value { name, width, element });
        ValueId(self.values.len() - 1)
    }

    fn whole(&self, value: ValueId) -> View {
        View { value, offset: 0, width: self.values[value.0].width }
    }

    fn matrix(&self, tensor: Tensor, rows: u64, columns: u64) -> Matrix {
        // A small error in these two changes which experts or keys are read, so they stay exact.
        let chooses = matches!(tensor, Tensor::Router | Tensor::IndexWeights);
        let storage = match self.format {
            WeightFormat::Int8 if !chooses => Storage::Int8,
            _ if self.model.fp8 && tensor.is_quantised() => Storage::Fp8,
            _ => Storage::Precision,
        };
        Matrix {
            name: format!("{}.weight", self.model.tensors.stem(tensor)),
            rows,
            columns,
            storage,
        }
    }

    fn vector(&self, tensor: Tensor, ending: &str, length: u64) -> Vector {
        Vector { name: format!("{}.{ending}", self.model.tensors.stem(tensor)), length }
    }

    fn norm(&self, gain: Tensor, length: u64, eps: f64) -> Norm {
        Norm { gain: self.vector(gain, "weight", length), eps: eps as f32 }
    }
}
