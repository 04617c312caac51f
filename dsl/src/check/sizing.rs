//! From what a spec asks for to a worker with a pool and a budget for each device.

use plimsoll_capacity::*;

use crate::devices::Card;
use crate::model::Model;
use crate::plan::*;

/// The settings that all of a deployment's workers share.
#[derive(Clone, Copy)]
pub(super) struct Common {
    pub context: Tokens,
    pub headroom: u64,
    pub share: Share,
    pub precision: Precision,
    pub weights: WeightFormat,
    pub page: Tokens,
}

/// One worker as it is written.
#[derive(Clone, Copy)]
pub(super) struct Ask {
    pub role: Role,
    pub device: Device,
    pub pipeline: bool,
    pub pool: PoolSize,
    pub replicas: u32,
    pub chunk: Option<Tokens>,
    pub batch: Option<u32>,
    pub reserve: Option<Bytes>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Device {
    /// `cpu`, `cuda` or a card's name.
    pub name: &'static str,
    pub processor: Processor,
    pub memory: Bytes,
    pub count: u32,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum PoolSize {
    Tokens(Tokens),
    /// Over all devices.
    Bytes(Bytes),
    Windows(u64),
    Auto,
}

impl Device {
    pub fn of(card: Card, count: u32) -> Device {
        let processor = Processor::Cuda { arch: card.arch };
        Device { name: card.name, processor, memory: card.memory, count }
    }
}

pub(super) struct Sizer<'a> {
    pub model: &'a Model,
    pub measure: Measure,
}

impl Sizer<'_> {
    /// The most devices that the model can be spread over.
    pub fn most_devices(&self) -> u32 {
        self.model.layers.len().min(MAX_DEVICES) as u32
    }

    /// The worker that `ask` describes, whether it fits or not.
    pub fn size(&self, common: &Common, ask: &Ask) -> Worker {
        let Common { context, headroom, share, precision, weights, page } = *common;
        let (chunk, batch, reserve) = match ask.device.processor {
            Processor::Cpu => (Tokens(512), 64, Bytes(256 << 20)),
            Processor::Cuda { .. } => (Tokens(2_048), 256, Bytes(1_536 << 20)),
        };
        let batch = ask.batch.unwrap_or(ask.chunk.map_or(batch, |rows| batch.min(rows.0 as u32)));
        let target = Target {
            processor: ask.device.processor,
            device_name: ask.device.name.into(),
            // Beyond either of these limits the worker is refused, but it is still measured.
            devices: ask.device.count.min(self.most_devices()),
            context: context.min(MAX_CONTEXT),
            precision,
            weights,
            page,
            chunk: ask.chunk.unwrap_or(chunk.min(context).max(Tokens(batch.into()))),
            batch,
        };
        let (memory, reserve) = (ask.device.memory, ask.reserve.unwrap_or(reserve));
        let stage = |Footprint { layers, weights, kv_per_token, page_bytes, scratch }| Stage {
            layers,
            kv_per_token,
            budget: Budget { memory, weights, page_bytes, scratch, reserve },
        };
        let stages: Vec<Stage> =
            (self.measure)(self.model, &target).into_iter().map(stage).collect();
        let pool = match ask.pool {
            PoolSize::Tokens(tokens) => tokens,
            PoolSize::Windows(count) => tokens_in(pages_for_windows(count, context, page), page),
            PoolSize::Auto => tokens_in(room(&stages, page), page),
            PoolSize::Bytes(bytes) => {
                tokens_in(Pages(bytes.0 / page_bytes(&stages).0.max(1)), page)
            }
        };
        let positions = Tokens(self.model.positions);
        let promise = Promise { context, positions, headroom, share, pool, page };
        Worker { role: ask.role, target, replicas: ask.replicas, promise, stages }
    }
}

/// The largest pool that every device has room for and whose pages can be numbered.
pub(super) fn room(stages: &[Stage], page: Tokens) -> Pages {
    let numbered = Pages(MAX_PAGES.0 - allocated_pages(Pages(0), page).0);
    stages.iter().map(|stage| stage.budget.largest_pool(page)).fold(numbered, Pages::min)
}

/// One page on all devices.
pub(super) fn page_bytes(stages: &[Stage]) -> Bytes {
    Bytes(stages.iter().map(|stage| stage.budget.page_bytes.0).sum())
}
