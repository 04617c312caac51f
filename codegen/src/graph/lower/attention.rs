//! Grouped-query attention, and the delta net that some layers have in its place.

use plimsoll_dsl::model::{DeltaNet, Grouped};

use super::*;
use crate::graph::rope::rotation;

impl Lowering<'_> {
    pub(super) fn grouped(&mut self, block: &Grouped, input: ValueId) -> View {
        let [heads, kv_heads, dim] = [block.heads, block.kv_heads, block.head_dim].map(u64::from);
        // A window that the context never fills keeps all.
        let keep = block.sliding_window.filter(|&rows| rows < self.target.context.0);
        let keep = keep.map_or(Keep::All, Keep::Last);
        let [keys, values] = [(); 2].map(|()| self.store(kv_heads, dim, keep));
        let (parts, gate) = self.projections(block, input);
        let query = self.value("query", heads * dim, self.narrow);
        let norms = || [Tensor::QueryNorm, Tensor::KeyNorm].map(|gain| self.norm(gain, dim));
        let epilogue = Epilogue::Qkv(Qkv {
            heads,
            norms: block.qk_norm.then(norms),
            value_norm: block.value_norm.then_some(self.model.norm.eps as f32),
            rotation: rotation(&block.rope, block.head_dim, self.target.context),
            query,
            keys,
            values,
        });
        self.ops.push(Op::Linear(Linear {
            input: self.input(input),
            parts: parts.into(),
            epilogue,
        }));
        let mut out = self.value("attended", heads * dim, self.narrow);
        self.ops.push(Op::Attention(Attention {
            heads,
            keys,
            values,
            value_dim: dim,
            scale: scale(block.score_scale, dim),
            cap: block.score_cap.map(|cap| cap as f32),
            sinks: block.sinks.then(|| self.parameter(Tensor::Sinks, heads)),
            query,
            selection: None,
            out,
        }));
        if let Some(gate) = gate {
            let gate = self.multiply(input, Tensor::Gate, gate);
            let function = Function::Gate(Activation::Sigmoid, self.whole(out));
            out = self.map("gated", gate, function, self.narrow).value;
        }
        self.project(out, Tensor::Output, self.model.hidden.into(), block.output_bias)
    }

    /// Those of the query, the key and the value; and of the gate, which alternates with the query.
    fn projections(
        &self,
        block: &Grouped,
        input: ValueId,
    ) -> ([Projection; 3], Option<Projection>) {
        let dim = u64::from(block.head_dim);
        let [queries, keys] = [block.heads, block.kv_heads].map(|heads| u64::from(heads) * dim);
        let stride = if block.gated { 2 * dim } else { dim };
        let values = if block.keys_as_values { 0 } else { keys };
        let sizes = [queries / dim * stride, keys, values];
        let is_fused = self.model.tensors.has(Tensor::QueryKeyValue);
        let take = |which: usize, first: u64, rows: u64, stride: u64| {
            let (tensor, before, outputs) = match is_fused {
                true => (Tensor::QueryKeyValue, sizes[..which].iter().sum(), sizes.iter().sum()),
                false => ([Tensor::Query, Tensor::Key, Tensor::Value][which], 0, sizes[which]),
            };
            let whole = self.projection(input, tensor, rows, block.qkv_bias);
            let run = if stride == dim { rows } else { dim };
            let part = Part {
                first: before + first,
                run,
                stride: stride.max(run),
                ..Part::whole(outputs)
            };
            if rows == outputs { whole } else { within(whole, part) }
        };
        let value = if block.keys_as_values { 1 } else { 2 };
        let parts = [take(0, 0, queries, stride), take(1, 0, keys, dim), take(value, 0, keys, dim)];
        (parts, block.gated.then(|| take(0, dim, queries, stride)))
    }

    pub(super) fn delta_net(&mut self, block: &DeltaNet, input: ValueId) -> View {
        let [key_heads, heads, key_dim, value_dim, taps] =
            [block.key_heads, block.value_heads, block.key_dim, block.value_dim, block.taps]
                .map(u64::from);
        let channels = 2 * key_heads * key_dim + heads * value_dim;
        let [mixed, gate, step, strength] = [
            (Tensor::DeltaInput, channels),
            (Tensor::DeltaGate, heads * value_dim),
            (Tensor::DeltaStep, heads),
            (Tensor::DeltaStrength, heads),
        ]
        .map(|(tensor, rows)| self.project(input, tensor, rows, false));

        let tap = |first| Vector {
            part: Some(Part { first, run: 1, stride: taps, ..Part::whole(channels * taps) }),
            ..self.vector(Tensor::DeltaConvolution, "weight", channels)
        };
        let weights = (0..taps).map(tap).collect();
        let store = self.store(taps - 1, channels, Keep::Latest);
        let convolved = self.value("convolved", channels, Element::F32);
        self.ops.push(Op::Convolve(Convolve {
            input: mixed,
            taps: weights,
            store,
            out: convolved,
        }));

        let store = self.store(heads, key_dim * value_dim, Keep::Latest);
        let out = self.value("recalled", heads * value_dim, Element::F32);
        self.ops.push(Op::Delta(Delta {
            key_heads,
            key_dim,
            input: convolved,
            step,
            strength,
            rate: self.parameter(Tensor::DeltaRate, heads),
            step_bias: self.parameter(Tensor::DeltaStepBias, heads),
            store,
            out,
        }));
        let norm = self.plain_norm(Tensor::DeltaNorm, value_dim, self.model.norm.eps);
        let out = self.map("normalised", self.whole(out), Function::Normalise(norm), Element::F32);
        let out = self.map("gated", gate, Function::Gate(Activation::Silu, out), self.narrow);
        self.project(out.value, Tensor::DeltaOutput, self.model.hidden.into(), false)
    }
}
