//! Values that exist only if the compiler has evaluated the rules.
//!
//! Name a proof in a top-level `const`, so that `cargo check` evaluates it too:
//!
//! ```
//! use plimsoll_capacity::{Capacity, Device, Fits, Pool, Window};
//!
//! const CAPACITY: Capacity = Fits::<
//!     Window<8_192, 8_192, 1, 10_000>,
//!     Pool<8_192, 16>,
//!     Device<{ 1 << 30 }, 270_000_000, 368_880, 30_000_000, { 256 << 20 }>,
//! >::PROOF;
//! assert_eq!(CAPACITY.pool().0, 512);
//! ```

use core::marker::PhantomData;

use crate::*;

/// The window, the model's trained positions, the headroom in windows and a tenant's [`Share`].
pub struct Window<const CONTEXT: u64, const POSITIONS: u64, const HEADROOM: u64, const SHARE: u64>;

/// The pool and its page, in tokens.
pub struct Pool<const TOKENS: u64, const PAGE: u64>;

/// One device's [`Budget`], in bytes.
pub struct Device<
    const MEMORY: u64,
    const WEIGHTS: u64,
    const PAGE_BYTES: u64,
    const SCRATCH: u64,
    const RESERVE: u64,
>;

/// The claim that a [`Window`] fits a [`Pool`], and the pool its [`Devices`].
pub struct Fits<W, P, D>(PhantomData<(W, P, D)>);

/// A [`Device`], or a pair of such lists: `(Device<…>, (Device<…>, Device<…>))`.
pub trait Devices: sealed::List {}

mod sealed {
    use crate::{Budget, MAX_DEVICES};

    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Budgets {
        pub each: [Budget; MAX_DEVICES],
        pub count: usize,
    }

    pub trait List {
        const BUDGETS: Budgets;
    }
}

use sealed::{Budgets, List};

impl<T: List> Devices for T {}

impl<const M: u64, const W: u64, const P: u64, const S: u64, const R: u64> List
    for Device<M, W, P, S, R>
{
    const BUDGETS: Budgets = {
        let budget = Budget {
            memory: Bytes(M),
            weights: Bytes(W),
            page_bytes: Bytes(P),
            scratch: Bytes(S),
            reserve: Bytes(R),
        };
        Budgets { each: [budget; MAX_DEVICES], count: 1 }
    };
}

impl<A: List, B: List> List for (A, B) {
    const BUDGETS: Budgets = {
        let (mut all, more) = (A::BUDGETS, B::BUDGETS);
        assert!(all.count + more.count <= MAX_DEVICES, "a worker spans too many devices");
        let mut index = 0;
        while index < more.count {
            all.each[all.count] = more.each[index];
            all.count += 1;
            index += 1;
        }
        all
    };
}

impl<
    const CONTEXT: u64,
    const POSITIONS: u64,
    const HEADROOM: u64,
    const SHARE: u64,
    const TOKENS: u64,
    const PAGE: u64,
    D: Devices,
> Fits<Window<CONTEXT, POSITIONS, HEADROOM, SHARE>, Pool<TOKENS, PAGE>, D>
{
    /// The only source of a [`Capacity`]. Naming it for a claim that is false stops the build.
    pub const PROOF: Capacity = {
        let promise = Promise {
            context: Tokens(CONTEXT),
            positions: Tokens(POSITIONS),
            headroom: HEADROOM,
            share: Share(SHARE),
            pool: Tokens(TOKENS),
            page: Tokens(PAGE),
        };
        let budgets = D::BUDGETS;
        // The compiler's message quotes the claim's type, and with it every number.
        refuse(promise.first_violation(budgets.each.split_at(budgets.count).0));
        let (mut page_bytes, mut device) = ([Bytes(0); MAX_DEVICES], 0);
        while device < budgets.count {
            page_bytes[device] = budgets.each[device].page_bytes;
            device += 1;
        }
        let all = Group::new(Keep::All, &promise, promise.context, 1, &page_bytes);
        Capacity { promise, budgets, groups: [all; MAX_GROUPS], group_count: 1 }
    };
}

/// Stops the build if a rule is broken.
const fn refuse(violation: Option<Violation>) {
    match violation {
        None => {}
        Some(Violation::Zero) => panic!("the context, page and headroom must not be zero"),
        Some(Violation::PoolTooSmall { .. }) => {
            panic!("the context window does not fit the KV pool")
        }
        Some(Violation::ShareTooSmall { .. }) => {
            panic!("the context window does not fit one tenant's share of the KV pool")
        }
        Some(Violation::BeyondPositions { .. }) => {
            panic!("the context window is longer than the model's trained positions")
        }
        Some(Violation::ContextTooLong { .. } | Violation::TooManyPages { .. }) => {
            panic!("a position or a page number does not fit its integer type")
        }
        Some(Violation::OutOfMemory { .. }) => {
            panic!("weights, KV pool, scratch and reserve do not fit the device")
        }
    }
}

impl Group {
    /// Adds this group to what was proved. In a `const`, it stops the build unless a sequence fits
    /// the group's pool, and all the pools together every device.
    pub const fn prove(self, mut capacity: Capacity) -> Capacity {
        assert!(capacity.group_count < MAX_GROUPS, "a model has too many groups of stores");
        refuse(self.violation(&capacity.promise));
        capacity.groups[capacity.group_count] = self;
        capacity.group_count += 1;
        let mut device = 0;
        while device < capacity.budgets.count {
            refuse(Group::overflow(capacity.groups(), device, &capacity.budgets.each[device]));
            device += 1;
        }
        capacity
    }
}

/// Proof that a pool holds what its deployment promises. Pools and engines take their sizes from
/// it, and only [`Fits::PROOF`] makes one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capacity {
    promise: Promise,
    budgets: Budgets,
    groups: [Group; MAX_GROUPS],
    group_count: usize,
}

/// No part of the released surface.
#[doc(hidden)]
impl Capacity {
    /// Every group's pool. The methods below speak of the first, which keeps every row.
    pub const fn groups(&self) -> &[Group] {
        self.groups.split_at(self.group_count).0
    }

    /// The index of the group that keeps this.
    pub fn group_of(&self, keep: Keep) -> Option<usize> {
        self.groups().iter().position(|group| group.keep == keep)
    }
}

impl Capacity {
    /// What was proved.
    pub const fn promise(&self) -> &Promise {
        &self.promise
    }

    /// The budget of each device, in pipeline order.
    pub const fn devices(&self) -> &[Budget] {
        self.budgets.each.split_at(self.budgets.count).0
    }

    /// The window: prompt plus reply.
    pub const fn context(&self) -> Tokens {
        self.promise.context
    }

    /// The rows in a page.
    pub const fn page(&self) -> Tokens {
        self.promise.page
    }

    /// The pages that requests can use.
    pub const fn pool(&self) -> Pages {
        self.promise.pool_pages()
    }

    /// The pages of one full window.
    pub const fn window(&self) -> Pages {
        pages_for(self.context(), self.page())
    }

    /// The pages that the engine hands out, numbered from zero.
    pub const fn managed(&self) -> Pages {
        managed_pages(self.pool(), self.page())
    }

    /// The pages that a backend allocates.
    pub const fn allocated(&self) -> Pages {
        allocated_pages(self.pool(), self.page())
    }
}

/// The claim that prefill and decode hold KV alike. Each side is a digest of its model, precision
/// and page layout.
pub struct Agree<const PREFILL: u128, const DECODE: u128>;

impl<const PREFILL: u128, const DECODE: u128> Agree<PREFILL, DECODE> {
    /// The only source of an [`Agreement`].
    pub const PROOF: Agreement = {
        assert!(PREFILL == DECODE, "prefill and decode differ in model, precision or page layout");
        Agreement { layout: PREFILL }
    };
}

/// Proof that pages written by a deployment's prefill worker mean the same to its decode worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Agreement {
    layout: u128,
}

impl Agreement {
    /// The digest on which both sides agree.
    pub const fn layout(&self) -> u128 {
        self.layout
    }
}
