//! Turns a graph into a program: lays out memory, and collects sections and their kernels.

use std::ops::RangeInclusive;

use plimsoll_cuda_program::meaning::{self, Meaning};
use plimsoll_cuda_program::wire::{self, Buffers};
use plimsoll_cuda_program::{
    ALIGNMENT, Address, Argument, Count, Extent, Format, Kernel, Launch, Op, Order, Program,
    Section, Stage, Tensor, Values, Vector, Weight,
};
use plimsoll_dsl::model::Pairing;
use plimsoll_dsl::plan::{Precision, Processor, Target};

use super::kernel::Instance;
use crate::graph::{self, Element, Graph, Layout, Rotation, ValueId, View, balanced_stages};

/// Every size of step.
pub(super) const ALWAYS: RangeInclusive<u32> = 1..=u32::MAX;

/// A program, and the instance behind each of its kernels.
pub(super) struct Built {
    pub program: Program,
    pub instances: Vec<Instance>,
}

/// A launch, but for its kernel.
pub(super) struct Call {
    pub count: Count,
    pub when: RangeInclusive<u32>,
    pub blocks: Extent,
    pub across: [u64; 2],
    pub arguments: Vec<Argument>,
}

impl Call {
    /// One block for every `each` rows of every step.
    pub fn rows(each: u64, arguments: Vec<Argument>) -> Call {
        let blocks = Extent::every(each);
        Call { count: Count::Rows, when: ALWAYS, blocks, across: [1, 1], arguments }
    }
}

/// The scratch buffer holds the step's records, the graph's values, what lasts from op to op
/// (angles, experts' groups), and last the temporaries of whichever op is running.
pub(super) struct Builder<'a> {
    pub graph: &'a Graph,
    pub arch: u32,
    pub precision: Format,
    pub context: u64,
    pub chunk: u64,
    pub batch: u64,
    pub buffers: Buffers,
    /// Each distinct rotation, and its table of angles.
    pub angles: Vec<(Rotation, Values)>,
    /// The rows of each expert, from a layer's routing to its last expert op.
    pub grouping: u64,
    layout: Layout,
    temporaries: u64,
    /// The end of the running op's temporaries.
    top: u64,
    pub section: Section,
    launches: Vec<Launch>,
    kernels: Vec<Kernel>,
    instances: Vec<Instance>,
}

/// Compiles `graph` as far as can be done without NVRTC.
pub(super) fn build(graph: &Graph, target: &Target) -> Built {
    let mut builder = Builder::new(graph, target);
    let [scrub, transfer] = builder.page_kernels();
    let shares_table = graph.head == graph.embedding && target.devices == 1;
    let table = builder.prelude(shares_table);
    let prelude = builder.end_section();
    builder.embed(table.clone());
    let embed = builder.end_section();
    let blocks: Vec<Section> = graph.blocks.iter().map(|block| builder.block(block)).collect();
    builder.head(table);
    let head = builder.end_section();

    // The pool's size is not known here, so a layer's cache weighs as one full window.
    let cost = |block: &Section| block.weight_bytes + builder.context * block.row_bytes;
    let costs: Vec<u64> = graph.layers.iter().map(|&block| cost(&blocks[block])).collect();
    let stages =
        balanced_stages(&costs, embed.weight_bytes, head.weight_bytes, target.devices as usize);
    let carried = [graph.residual].into_iter().chain(graph.selection);
    let program = Program {
        arch: builder.arch,
        device_name: target.device_name.clone(),
        precision: builder.precision,
        vocab: graph.head.rows as u32,
        context: builder.context as u32,
        page: target.page.0 as u32,
        chunk: builder.chunk as u32,
        batch: target.batch,
        scrub,
        transfer,
        prelude,
        embed,
        blocks,
        layers: graph.layers.clone(),
        head,
        stages: stages.into_iter().map(|layers| Stage { layers }).collect(),
        buffers: builder.buffers,
        carried: carried.map(|id| builder.value(id)).collect(),
        kernels: builder.kernels,
    };
    Built { program, instances: builder.instances }
}

/// Takes `bytes` from `top`.
fn take(top: &mut u64, bytes: u64) -> u64 {
    let start = *top;
    *top += bytes.next_multiple_of(ALIGNMENT);
    start
}

fn buffers(graph: &Graph, target: &Target, context: u64) -> Buffers {
    let (batch, chunk, vocab) = (u64::from(target.batch), target.chunk.0, graph.head.rows);
    let heads = graph.blocks.iter().flat_map(|block| &block.ops).filter_map(|op| match op {
        graph::Op::Attention { shape, .. } => Some(shape.heads),
        graph::Op::LatentAttention { shape, .. } => Some(shape.heads),
        _ => None,
    });
    let mut top = 0;
    let mut records = |count: u64, words: usize| take(&mut top, count * words as u64 * 4);
    Buffers {
        tickets: records(batch * heads.max().unwrap_or(0), 1),
        slots: records(wire::slots(target.batch) as u64, 1),
        results: records(batch, wire::RESULT_WORDS),
        bad: records(batch, 1),
        counts: records(1, Count::KINDS + 1),
        spans: records(batch, wire::SPAN_WORDS),
        samples: records(batch, wire::SAMPLE_WORDS),
        rows: records(chunk, wire::ROW_WORDS),
        tiles: records(batch + chunk / u64::from(wire::TILE_ROWS), wire::WORK_WORDS),
        splits: records(batch * u64::from(wire::segments(context as u32)), wire::WORK_WORDS),
        pages: records(batch * context.div_ceil(target.page.0), wire::PAGE_WORDS),
        adjustments: records(wire::adjustments(vocab as u32) as u64, wire::ADJUSTMENT_WORDS),
        masks: records(batch * vocab.div_ceil(32), 1),
        end: records(0, 0),
    }
}

fn same_angles(one: &Rotation, other: &Rotation) -> bool {
    one.frequencies == other.frequencies && one.amplitude == other.amplitude
}

/// The self-test's form of `rotation`.
pub(super) fn rope(rotation: &Rotation) -> meaning::Rope {
    meaning::Rope {
        frequencies: rotation.frequencies.clone(),
        amplitude: rotation.amplitude,
        neighbours: rotation.pairing == Pairing::Neighbours,
    }
}

impl<'a> Builder<'a> {
    fn new(graph: &'a Graph, target: &Target) -> Builder<'a> {
        // The checker measures a deployment before it refuses a window that no position type holds.
        let context = target.context.0.clamp(1, plimsoll_capacity::MAX_CONTEXT.0);
        let (buffers, chunk) = (buffers(graph, target, context), target.chunk.0);
        let layout = Layout::new(graph, chunk);
        let mut top = buffers.end + layout.bytes;
        let mut angles: Vec<(Rotation, Values)> = Vec::new();
        let mut grouping_bytes = 0;
        for op in graph.blocks.iter().flat_map(|block| &block.ops) {
            let rotation = match op {
                graph::Op::Linear(graph::Linear {
                    epilogue: graph::Epilogue::Qkv(qkv), ..
                }) => &qkv.rotation,
                graph::Op::LatentStore { rotation, .. }
                | graph::Op::IndexStore { rotation, .. }
                | graph::Op::Select { rotation, .. }
                | graph::Op::Absorb { rotation, .. } => rotation,
                graph::Op::Route { experts, .. } => {
                    let bytes = super::experts::Grouping::new(experts, chunk, 0).end;
                    grouping_bytes = grouping_bytes.max(bytes);
                    continue;
                }
                _ => continue,
            };
            if !angles.iter().any(|(known, _)| same_angles(known, rotation)) {
                let width = 2 * rotation.frequencies.len() as u64;
                let offset = take(&mut top, chunk * width * 4);
                let table = Values { offset, width, stride: width, format: Format::F32 };
                angles.push((rotation.clone(), table));
            }
        }
        let grouping = take(&mut top, grouping_bytes);
        Builder {
            graph,
            arch: match target.processor {
                Processor::Cuda { arch } => arch,
                Processor::Cpu => 80,
            },
            precision: match graph.precision {
                Precision::Bf16 => Format::Bf16,
                Precision::F32 => Format::F32,
            },
            context,
            chunk,
            batch: target.batch.into(),
            buffers,
            angles,
            grouping,
            layout,
            temporaries: top,
            top,
            section: Section::default(),
            launches: Vec::new(),
            kernels: Vec::new(),
            instances: Vec::new(),
        }
    }

    fn block(&mut self, block: &graph::Block) -> Section {
        self.section.row_bytes = (block.cache_width + block.index_width) * self.precision.bytes();
        for op in &block.ops {
            let meaning = self.op(block, op);
            self.end_op(meaning);
        }
        self.end_section()
    }

    fn op(&mut self, block: &graph::Block, op: &graph::Op) -> Meaning {
        use graph::Op::*;
        match op {
            Linear(linear) => self.linear(linear),
            Attention { shape, scale, query, out } => self.grouped(shape, *scale, *query, *out),
            Route { experts, logits, bias, choices, weights } => {
                self.route(experts, *logits, bias.as_ref(), *choices, *weights)
            }
            ExpertsUp { experts, input, choices, gate, up, out } => {
                self.experts_up(experts, input, *choices, [gate, up], *out)
            }
            ExpertsDown { experts, input, choices, weights, down, parts } => {
                self.experts_down(experts, *input, [*choices, *weights], down, *parts)
            }
            LatentStore { shape, input, norm, rotation } => {
                self.latent_store(shape, *input, norm, rotation)
            }
            IndexStore { key, norm, bias, rotation } => {
                self.index_store(*key, norm, bias, rotation, block.cache_width)
            }
            Select { query, weights, rotation, out, .. } => {
                self.select(*query, *weights, rotation, block.cache_width, *out)
            }
            Absorb { shape, query, kv_up, rotation, out } => {
                self.absorb(shape, *query, kv_up, rotation, *out)
            }
            LatentAttention { shape, scale, query, selection, out } => {
                self.latent(shape, *scale, *query, *selection, *out)
            }
            Expand { shape, input, kv_up, out } => self.expand(shape, *input, kv_up, *out),
        }
    }

    /// Makes an op of the launches since the last one, and frees its temporaries.
    pub fn end_op(&mut self, meaning: Meaning) {
        self.section.ops.push(Op { launches: std::mem::take(&mut self.launches), meaning });
        self.section.scratch_bytes = self.section.scratch_bytes.max(self.top);
        self.top = self.temporaries;
    }

    fn end_section(&mut self) -> Section {
        std::mem::take(&mut self.section)
    }

    /// The most shared memory that a block may ask for.
    pub fn shared_limit(&self) -> u64 {
        super::shared_limit(self.arch)
    }

    /// The index of `instance`'s kernel. Equal instances share one.
    pub fn kernel(&mut self, label: &str, instance: Instance) -> usize {
        if let Some(known) = self.instances.iter().position(|known| *known == instance) {
            return known;
        }
        let mut name = label.to_owned();
        for number in 2.. {
            if self.kernels.iter().all(|kernel| kernel.name != name) {
                break;
            }
            name = format!("{label}_{number}");
        }
        let shared_bytes = instance.shared_bytes.try_into().unwrap_or(u32::MAX);
        self.kernels.push(Kernel { name, threads: instance.threads as u32, shared_bytes });
        self.instances.push(instance);
        self.kernels.len() - 1
    }

    /// Adds a launch to the running op, unless no step is of a size that it applies to.
    pub fn launch(&mut self, label: &str, instance: Instance, call: Call) {
        let Call { count, when, blocks, across, arguments } = call;
        let most = match count {
            Count::Spans | Count::Samples => self.batch,
            Count::Rows => self.chunk,
            Count::Tiles if self.chunk.min(self.context) == 1 => 0,
            Count::Tiles | Count::Splits => u64::MAX,
        };
        if when.is_empty() || u64::from(*when.start()) > most {
            return;
        }
        let parameter_bytes = 8 * arguments.len() as u64;
        let kernel = self.kernel(label, Instance { parameter_bytes, ..instance });
        let across = across.map(|blocks| blocks.try_into().unwrap_or(u32::MAX));
        self.launches.push(Launch { kernel, count, when, blocks, across, arguments });
    }

    /// Scratch that lasts until the running op ends.
    pub fn temporary(&mut self, rows: u64, width: u64, format: Format) -> Values {
        let offset = take(&mut self.top, rows * width * format.bytes());
        Values { offset, width, stride: width, format }
    }

    /// Room for `bytes` of the running section's weights.
    pub fn reserve(&mut self, bytes: u64) -> u64 {
        take(&mut self.section.weight_bytes, bytes)
    }

    pub fn value(&self, id: ValueId) -> Values {
        self.view(View { value: id, offset: 0, width: self.graph.values[id.0].width })
    }

    pub fn view(&self, view: View) -> Values {
        let value = &self.graph.values[view.value.0];
        let format = match value.element {
            Element::Precision => self.precision,
            Element::F32 => Format::F32,
            Element::U32 => Format::U32,
        };
        let start = self.buffers.end + self.layout.offset(view.value);
        let offset = start + view.offset * format.bytes();
        Values { offset, width: view.width, stride: value.width, format }
    }

    /// Loads `parts`, end to end.
    pub fn vectors(&mut self, parts: &[&graph::Vector], order: Order) -> Vector {
        let tensor = |part: &&graph::Vector| Tensor {
            name: part.name.clone(),
            rows: part.length,
            columns: 1,
        };
        let parts = parts.iter().map(tensor).collect();
        let mut vector = Vector { address: Address::Own(0), parts, order };
        let mut loaded = self.section.weights.iter().filter_map(|weight| match weight {
            Weight::Vector(known) => Some(known),
            _ => None,
        });
        if let Some(known) =
            loaded.find(|known| known.parts == vector.parts && known.order == order)
        {
            return known.clone();
        }
        vector.address = Address::Own(self.reserve(vector.length() * 4));
        self.section.weights.push(Weight::Vector(vector.clone()));
        vector
    }

    pub fn vector(&mut self, vector: &graph::Vector) -> Address {
        self.vectors(&[vector], Order::Plain).address
    }

    pub fn norm(&mut self, norm: &graph::Norm) -> meaning::Norm {
        meaning::Norm { gain: self.vector(&norm.gain), eps: norm.eps }
    }

    /// The address of one of the step's counts.
    pub fn count(&self, count: Count) -> Argument {
        Argument::Scratch(self.buffers.counts + 4 * count as u64)
    }

    /// The address of the rows' cosines and sines.
    pub fn angles_of(&self, rotation: &Rotation) -> Argument {
        let known = self.angles.iter().find(|(known, _)| same_angles(known, rotation));
        at(known.expect("every op's rotation has a table").1)
    }

    /// The fields of a `Cache`.
    pub fn cache(&self) -> [Argument; 4] {
        [Argument::Rows, Argument::Stamps, Argument::Layers, Argument::Scratch(self.buffers.bad)]
    }

    /// The elements in a row of the running layer's cache.
    pub fn row_width(&self) -> u64 {
        self.section.row_bytes / self.precision.bytes()
    }
}

/// The address of `values`.
pub(super) fn at(values: Values) -> Argument {
    Argument::Scratch(values.offset)
}

/// The address of a weight, or a null pointer.
pub(super) fn optional(address: Option<Address>) -> Argument {
    address.map_or(Argument::Number(0), Argument::Weight)
}
