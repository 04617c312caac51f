//! A checked deployment: all that the compiler needs, with every default filled in.

use std::ops::Range;

use plimsoll_capacity::{Budget, Bytes, Promise, Share, Tokens};

use crate::model::Model;

/// A deployment and its model.
#[derive(Clone, Debug, PartialEq)]
pub struct Plan {
    pub name: String,
    pub model: Model,
    pub served_as: Vec<String>,
    pub tenant: TenantLimits,
    /// How long an unused prefix stays cached, in seconds; `None` turns the cache off.
    pub prefix_cache: Option<u64>,
    pub redact: Vec<Redact>,
    /// One `Role::Worker`, or `Role::Prefill` and then `Role::Decode`.
    pub workers: Vec<Worker>,
}

/// One process and its pool.
#[derive(Clone, Debug, PartialEq)]
pub struct Worker {
    pub role: Role,
    pub target: Target,
    pub replicas: u32,
    pub promise: Promise,
    /// One for each device, in pipeline order.
    pub stages: Vec<Stage>,
}

impl Worker {
    /// The verdict that the generated proof will reach.
    pub fn fits(&self) -> bool {
        let budgets: Vec<Budget> = self.stages.iter().map(|stage| stage.budget).collect();
        self.promise.first_violation(&budgets).is_none()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Worker,
    Prefill,
    Decode,
}

impl Role {
    /// The word for it in a spec.
    pub fn name(self) -> &'static str {
        match self {
            Role::Worker => "worker",
            Role::Prefill => "prefill",
            Role::Decode => "decode",
        }
    }
}

/// What a worker's code is specialised to. Nothing here depends on the size of the pool.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    pub processor: Processor,
    /// The device as the spec names it, such as `h100`.
    pub device_name: String,
    /// Pipeline stages: at most the model's layers, and 1 on a CPU.
    pub devices: u32,
    pub precision: Precision,
    pub weights: WeightFormat,
    pub context: Tokens,
    /// A power of two from 16 to 256.
    pub page: Tokens,
    /// The most rows in a step; at least `batch`.
    pub chunk: Tokens,
    /// The most sequences, and the most rows of logits, in a step.
    pub batch: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Processor {
    Cpu,
    /// `arch` is the compute capability: 80 for sm_80.
    Cuda {
        arch: u32,
    },
}

/// The type of activations, of KV, and of matrices that are not quantised.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Precision {
    Bf16,
    F32,
}

impl Precision {
    /// The word for it in a spec.
    pub fn name(self) -> &'static str {
        match self {
            Precision::Bf16 => "bf16",
            Precision::F32 => "f32",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WeightFormat {
    Stored,
    /// Quantised at load. Only on a CPU, at bf16, and not from fp8.
    Int8,
}

impl WeightFormat {
    /// The word for it in a spec.
    pub fn name(self) -> &'static str {
        match self {
            WeightFormat::Stored => "stored",
            WeightFormat::Int8 => "int8",
        }
    }
}

/// The layers on one device, and that device's memory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stage {
    pub layers: Range<u32>,
    /// One token's keys and values in these layers.
    pub kv_per_token: Bytes,
    pub budget: Budget,
}

/// Ceilings for each tenant; `None` is no ceiling.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TenantLimits {
    pub kv_share: Share,
    pub running: Option<u32>,
    pub queued: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Redact {
    Email,
    Phone,
    ApiKey,
}

impl Redact {
    pub const ALL: [Redact; 3] = [Redact::Email, Redact::Phone, Redact::ApiKey];

    /// The word for it in a spec.
    pub fn name(self) -> &'static str {
        match self {
            Redact::Email => "email",
            Redact::Phone => "phone",
            Redact::ApiKey => "api_key",
        }
    }
}

/// What a backend allocates on one device, to the byte.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Footprint {
    pub layers: Range<u32>,
    pub weights: Bytes,
    /// One token's keys and values in these layers.
    pub kv_per_token: Bytes,
    /// One page of these layers, stamps included.
    pub page_bytes: Bytes,
    pub scratch: Bytes,
}

/// Gives the checker a model's footprint on each device of a target. The compiler supplies it,
/// since only the compiler knows how its backends lay memory out.
pub type Measure = fn(&Model, &Target) -> Vec<Footprint>;
