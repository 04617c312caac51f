//! Feed-forward blocks: dense ones, and experts.

use plimsoll_dsl::model::Routing;

use super::*;

impl Lowering<'_> {
    pub(super) fn dense(&mut self, input: ValueId, by: Activation, width: u64) -> View {
        let parts = [(Tensor::Gate, 0), (Tensor::Up, width)].map(|(tensor, first)| {
            let fused = self.projection(input, Tensor::GateUp, width, false);
            match self.model.tensors.has(Tensor::GateUp) {
                true => within(fused, Part { first, outputs: 2 * width, ..Part::whole(width) }),
                false => self.projection(input, tensor, width, false),
            }
        });
        self.gated(input, by, parts, Tensor::Down)
    }

    fn gated(
        &mut self,
        input: ValueId,
        by: Activation,
        [gate, up]: [Projection; 2],
        down: Tensor,
    ) -> View {
        let (gate, up) =
            (self.multiply(input, Tensor::Gate, gate), self.multiply(input, Tensor::Up, up));
        let out = self.map("gated", gate, Function::Gate(by, up), self.narrow);
        self.project(out.value, down, self.model.hidden.into(), false)
    }

    /// Joins the result to the residual stream, through `norm` if there is one.
    pub(super) fn experts(&mut self, block: model::Experts, input: ValueId, norm: Option<Tensor>) {
        let [count, active, width, hidden] =
            [block.count, block.active, block.width, self.model.hidden].map(u64::from);
        let (experts, activation) = (Experts { count, active }, block.activation);
        let [choices, weights] = self.route(block, experts, input);

        // So that norms fuse, all that reads them comes before anything adds to the residual stream.
        let own_input = match block.own_norms {
            true => self.normalise(self.whole(RESIDUAL), Tensor::ExpertsNorm),
            false => input,
        };
        let [gate, up, down] = self.expert_projections(block);
        let gated = self.value("experts_gated", active * width, self.narrow);
        self.ops.push(Op::ExpertsUp(ExpertsUp {
            experts,
            input: self.input(own_input),
            choices,
            activation,
            gate: gate.matrix,
            up: up.matrix,
            biases: gate.bias.zip(up.bias).map(Into::into),
            out: gated,
        }));
        let mut shared = self.shared_expert(block, input);
        let is_direct = norm.is_none() && !block.own_norms;
        shared.take_if(|_| is_direct).into_iter().for_each(|shared| self.join(shared, None));

        let parts = self.value("expert_parts", active * hidden, Element::F32);
        let out = if is_direct { RESIDUAL } else { self.value("routed", hidden, Element::F32) };
        let Projection { matrix: down, bias } = down;
        let op = ExpertsDown { experts, input: gated, choices, weights, down, bias, parts, out };
        self.ops.push(Op::ExpertsDown(op));
        if !is_direct {
            let routed = self.own_norm(block, self.whole(out), Tensor::ExpertsOutputNorm);
            let both =
                shared.map(|shared| self.map("both", routed, Function::Add(shared), Element::F32));
            self.join(both.unwrap_or(routed), norm);
        }
    }

    /// Gives the choices and their weights.
    fn route(&mut self, block: model::Experts, experts: Experts, input: ValueId) -> [ValueId; 2] {
        let (Experts { count, active }, hidden) = (experts, self.whole(RESIDUAL));
        let (input, logit_scale, bias, expert_scales) = match block.routing {
            Routing::Softmax => (input, 1.0, None, None),
            Routing::BiasedSigmoid => (
                input,
                1.0,
                Some(self.vector(Tensor::Router, "e_score_correction_bias", count)),
                None,
            ),
            Routing::ScaledSoftmax => {
                let gain = self.parameter(Tensor::RouterNorm, hidden.width);
                let input =
                    self.normalise_by(hidden, Norm { gain, eps: self.model.norm.eps as f32 });
                let scales = self.parameter(Tensor::ExpertScales, count);
                (input, scale(None, hidden.width), None, Some(scales))
            }
        };
        let logits = self.project(input, Tensor::Router, count, block.bias);
        let choices = self.value("choices", active, Element::U32);
        let weights = self.value("choice_weights", active, Element::F32);
        self.ops.push(Op::Route(Route {
            experts,
            logits,
            logit_scale,
            bias,
            groups: block.groups.into(),
            kept_groups: block.kept_groups.into(),
            normalise: block.normalise,
            scale: block.scale as f32,
            expert_scales,
            choices,
            weights,
        }));
        [choices, weights]
    }

    /// Gate, up and down: each expert's own tensors, or its parts of stacks.
    fn expert_projections(&self, block: model::Experts) -> [Projection; 3] {
        let (names, [width, hidden]) =
            (&self.model.tensors, [block.width, self.model.hidden].map(u64::from));
        let stacked = |outputs| Part {
            experts: Some(block.count.into()),
            transposed: names.stacks_transposed,
            ..Part::whole(outputs)
        };
        let half = |second: u64| match names.stacks_interleaved {
            true => Part { first: second, run: 1, stride: 2, ..stacked(2 * width) },
            false => Part { first: second * width, ..stacked(2 * width) },
        };
        [
            (Tensor::ExpertGate, Tensor::StackedGateUp, [width, hidden], half(0)),
            (Tensor::ExpertUp, Tensor::StackedGateUp, [width, hidden], half(1)),
            (Tensor::ExpertDown, Tensor::StackedDown, [hidden, width], stacked(hidden)),
        ]
        .map(|(own, stack, [rows, columns], part)| {
            if !names.has(stack) {
                let bias = block.bias.then(|| self.vector(own, "bias", rows));
                return Projection { matrix: self.matrix(own, rows, columns), bias };
            }
            let name = names.stem(stack);
            let bias = block.bias.then(|| Vector::whole(format!("{name}_bias"), rows));
            within(
                Projection { matrix: Matrix { name, ..self.matrix(stack, rows, columns) }, bias },
                part,
            )
        })
    }

    fn shared_expert(&mut self, block: model::Experts, input: ValueId) -> Option<View> {
        let width = block.shared_width?.into();
        let parts = [Tensor::SharedGate, Tensor::SharedUp]
            .map(|it| self.projection(input, it, width, false));
        let mut out = self.gated(input, block.activation, parts, Tensor::SharedDown);
        if block.shared_gate {
            let weight = self.project(input, Tensor::SharedWeight, 1, false);
            out = self.map("weighed", out, Function::Weigh(weight), Element::F32);
        }
        Some(self.own_norm(block, out, Tensor::SharedOutputNorm))
    }

    fn own_norm(&mut self, block: model::Experts, result: View, gain: Tensor) -> View {
        let function = Function::Normalise(self.norm(gain, result.width));
        if block.own_norms {
            self.map("normalised", result, function, Element::F32)
        } else {
            result
        }
    }
}
