//! Routed experts: rows are grouped by expert, so that a step reads each chosen expert once.

use std::ops::RangeInclusive;

use plimsoll_cuda_program::Argument::{Number, Scratch};
use plimsoll_cuda_program::meaning::{self, Meaning};
use plimsoll_cuda_program::{ALIGNMENT, Count, Extent, Order, Values};
use plimsoll_dsl::model::Experts;

use super::builder::{Builder, Call, at, optional};
use super::kernel::{File, Instance, shape};
use super::matmul::{Operand, Product, Tiling};
use crate::graph::{self, ValueId, View};

/// Scratch offsets of a step's groups. An item is one choice of one row.
pub(super) struct Grouping {
    /// The number of groups.
    count: u64,
    /// The items, sorted by expert.
    items: u64,
    /// Three words for each group.
    groups: u64,
    pub end: u64,
}

impl Grouping {
    pub fn new(experts: &Experts, chunk: u64, start: u64) -> Grouping {
        let most_items = chunk * u64::from(experts.active);
        let items = start + ALIGNMENT;
        let groups = items + 4 * most_items;
        let end = groups + 12 * (u64::from(experts.count) + most_items / 8);
        Grouping { count: start, items, groups, end }
    }
}

impl Builder<'_> {
    /// Chosen by the rows that an expert gets on average.
    fn expert_tilings(&self, experts: &Experts) -> Vec<(Tiling, RangeInclusive<u32>)> {
        let rows = |each: u64| each * u64::from(experts.count) / u64::from(experts.active);
        self.tilings(rows(4).max(8), rows(24), 64)
    }

    pub(super) fn route(
        &mut self,
        experts: &Experts,
        logits: View,
        bias: Option<&graph::Vector>,
        choices: ValueId,
        weights: ValueId,
    ) -> Meaning {
        let route = meaning::Route {
            logits: self.view(logits),
            bias: bias.map(|bias| self.vector(bias)),
            normalise: experts.normalise,
            scale: experts.scale as f32,
            choices: self.value(choices),
            weights: self.value(weights),
        };
        let counts = shape![EXPERTS = u64::from(experts.count), ACTIVE = u64::from(experts.active)];
        let shape = shape![
            IN_STRIDE = route.logits.stride,
            SIGMOID = route.bias.is_some(),
            NORMALISE = route.normalise,
            SCALE = route.scale,
        ];
        let rows = self.count(Count::Rows);
        let arguments = vec![
            rows,
            at(route.logits),
            optional(route.bias),
            at(route.choices),
            at(route.weights),
        ];
        let instance = Instance::new(File::Experts, "Route", 128, counts.clone() + &shape);
        self.launch("route", instance, Call::rows(4, arguments));

        let Grouping { count, items, groups, .. } =
            Grouping::new(experts, self.chunk, self.grouping);
        let threads = u64::from(experts.count).next_multiple_of(32).clamp(64, 512);
        for (tiling, when) in self.expert_tilings(experts) {
            let instance = Instance::new(File::Experts, "GroupItems", threads, counts.clone());
            let size = Number(tiling.rows());
            let mut arguments = vec![rows, at(route.choices), size];
            arguments.extend([count, groups, items].map(Scratch));
            let call = Call { when, blocks: Extent::at_most(1), ..Call::rows(1, arguments) };
            self.launch("group_by_expert", instance, call);
        }
        Meaning::Route(route)
    }

    pub(super) fn experts_up(
        &mut self,
        experts: &Experts,
        input: &graph::Input,
        choices: ValueId,
        parts: [&graph::Matrix; 2],
        out: ValueId,
    ) -> Meaning {
        let (input, out, width) = (self.input(input), self.value(out), u64::from(experts.width));
        let matrix = self.stacked(&parts, experts.count.into(), Order::Halves(2 * width));
        let values = match input.norm {
            Some(_) => self.normalise(input, Count::Rows, 1),
            None => input.values,
        };
        let (used, epilogue) = (experts.active.into(), Operand::writing("SwiGlu", out, width));
        let product = Product { label: "experts_up", matrix: &matrix, used, bias: None, epilogue };
        self.routed(experts, &product, values, used);
        Meaning::ExpertsUp { input, choices: self.value(choices), matrix, out }
    }

    pub(super) fn experts_down(
        &mut self,
        experts: &Experts,
        input: ValueId,
        routing: [ValueId; 2],
        down: &graph::Matrix,
        parts: ValueId,
    ) -> Meaning {
        let (input, parts) = (self.value(input), self.value(parts));
        let [choices, weights] = routing.map(|id| self.value(id));
        let matrix = self.stacked(&[down], experts.count.into(), Order::Plain);
        let (used, epilogue) = (experts.active.into(), Operand::writing("Store", parts, down.rows));
        let product =
            Product { label: "experts_down", matrix: &matrix, used, bias: None, epilogue };
        self.routed(experts, &product, Values { stride: down.columns, ..input }, 1);

        let residual = self.value(self.graph.residual);
        let shape = shape![ACTIVE = used, WIDTH = residual.width];
        let threads = (residual.width / 4).next_multiple_of(32).min(128);
        let arguments = vec![self.count(Count::Rows), at(parts), at(weights), at(residual)];
        let across = [residual.width.div_ceil(4 * threads), 1];
        let instance = Instance::new(File::Experts, "Combine", threads, shape);
        self.launch("combine_experts", instance, Call { across, ..Call::rows(1, arguments) });
        Meaning::ExpertsDown { input, choices, weights, matrix, residual }
    }

    /// Multiplies each item by its expert's matrix. `sharing` items in a row have one input.
    fn routed(&mut self, experts: &Experts, product: &Product, input: Values, sharing: u64) {
        let Grouping { count, items, groups, .. } =
            Grouping::new(experts, self.chunk, self.grouping);
        for (tiling, when) in self.expert_tilings(experts) {
            let source = Operand {
                template: "Routed",
                shape: shape![IN_STRIDE = input.stride, SHARING = sharing],
                fields: vec![Scratch(count), Scratch(groups), Scratch(items), at(input)],
            };
            let size = tiling.rows() as u32;
            let blocks = Extent::Groups { active: experts.active, experts: experts.count, size };
            self.matmul(product, source, 0, tiling, Call { when, blocks, ..Call::rows(1, vec![]) });
        }
    }
}
