//! The compute threads.
//!
//! A job is a number of independent items. Each thread works through its own contiguous share, so
//! that it can prefetch, and then steals from the ends of the others'. A job ends when its items
//! have, not when every thread has arrived: a thread that is asleep or has lost its core delays
//! nothing that it has not begun.

use std::cell::UnsafeCell;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use plimsoll_cpu_layout::MAX_THREADS;

use crate::Error;

/// How often a waiting thread polls before it starts to offer its core to others.
const SPINS: u32 = 400;
/// How long an idle worker stays awake: longer than the gap between two steps.
const LINGER: Duration = Duration::from_micros(500);

/// Who runs an item.
#[derive(Clone, Copy)]
pub struct Runner {
    pub thread: usize,
    /// The item of the same job that this thread ran last.
    pub previous: Option<usize>,
}

/// Takes an item's runner and its index.
type Job<'a> = dyn Fn(Runner, usize) + Sync + 'a;

/// The calling thread, which has index 0, and its workers.
pub struct Threads {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    running: AtomicBool,
}

struct Shared {
    progress: Progress,
    queues: Box<[Queue]>,
    panicked: AtomicBool,
    stopped: AtomicBool,
}

#[repr(align(128))]
struct Progress {
    /// Items not yet reported as done. While there is one, `job` is valid and unchanged.
    unfinished: AtomicUsize,
    job: UnsafeCell<&'static Job<'static>>,
}

// SAFETY: `job` is written only while nothing is unfinished, and read only by an item's holder.
unsafe impl Sync for Progress {}

#[derive(Default)]
#[repr(align(128))]
struct Queue {
    /// The unclaimed items: the first in the lower half, and their number in the upper.
    items: AtomicU64,
    asleep: AtomicBool,
}

const ONE_ITEM: u64 = 1 << 32;

impl Queue {
    fn is_empty(&self) -> bool {
        self.items.load(SeqCst) < ONE_ITEM
    }

    fn claim(&self, from_front: bool) -> Option<usize> {
        let take = |items: u64| Some(items.checked_sub(ONE_ITEM)? + u64::from(from_front));
        let items = self.items.fetch_update(AcqRel, Acquire, take).ok()?;
        let (first, count) = ((items % ONE_ITEM) as usize, (items / ONE_ITEM) as usize);
        Some(if from_front { first } else { first + count - 1 })
    }
}

impl Shared {
    /// Runs items until none is left to claim.
    fn work(&self, thread: usize) {
        let (mut done, mut runner) = (0, Runner { thread, previous: None });
        for victim in (thread..self.queues.len()).chain(0..thread) {
            while let Some(item) = self.queues[victim].claim(victim == thread) {
                // SAFETY: the claimed item is unfinished, so `run` has not returned.
                let job = unsafe { *self.progress.job.get() };
                if catch_unwind(AssertUnwindSafe(|| job(runner, item))).is_err() {
                    self.panicked.store(true, Relaxed);
                }
                (done, runner.previous) = (done + 1, Some(item));
            }
        }
        if done > 0 {
            self.progress.unfinished.fetch_sub(done, Release);
        }
    }

    fn serve(&self, thread: usize) {
        let queue = &self.queues[thread];
        while !self.stopped.load(SeqCst) {
            if wait_until(|| !queue.is_empty(), LINGER) {
                self.work(thread);
                continue;
            }
            queue.asleep.store(true, SeqCst);
            if queue.is_empty() && !self.stopped.load(SeqCst) {
                thread::park();
            }
            queue.asleep.store(false, SeqCst);
        }
    }
}

/// Whether `ready` came true within about `patience`.
fn wait_until(ready: impl Fn() -> bool, patience: Duration) -> bool {
    for _ in 0..SPINS {
        if ready() {
            return true;
        }
        std::hint::spin_loop();
    }
    let start = Instant::now();
    while !ready() {
        if start.elapsed() > patience {
            return false;
        }
        thread::yield_now();
    }
    true
}

impl Threads {
    /// `None` is as many as the process may use, by its affinity and its cgroup's quota.
    pub fn new(count: Option<usize>) -> Result<Threads, Error> {
        let allowed = || thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS);
        let count = count.unwrap_or_else(allowed);
        if !(1..=MAX_THREADS).contains(&count) {
            return Err(Error::ThreadCount(count));
        }
        let shared = Arc::new(Shared {
            progress: Progress {
                unfinished: AtomicUsize::new(0),
                job: UnsafeCell::new(&|_, _| ()),
            },
            queues: (0..count).map(|_| Queue::default()).collect(),
            panicked: AtomicBool::new(false),
            stopped: AtomicBool::new(false),
        });
        let mut threads = Threads { shared, workers: Vec::new(), running: AtomicBool::new(false) };
        for index in 1..count {
            let shared = Arc::clone(&threads.shared);
            let builder = thread::Builder::new().name(format!("compute-{index}"));
            threads
                .workers
                .push(builder.spawn(move || shared.serve(index)).map_err(Error::Thread)?);
        }
        Ok(threads)
    }

    pub fn count(&self) -> usize {
        self.shared.queues.len()
    }

    /// The items that `thread` starts with.
    #[inline]
    pub fn share(&self, items: usize, thread: usize) -> Range<usize> {
        let boundary = |thread: usize| (items * thread).div_ceil(self.count());
        boundary(thread)..boundary(thread + 1)
    }

    /// Calls `job(runner, item)` once for each item. No two calls on one thread overlap.
    ///
    /// # Panics
    /// If an item did, once all have ended; or if another job is running.
    pub fn run(&self, items: usize, job: &Job) {
        assert!(!self.running.swap(true, Acquire), "jobs cannot overlap");
        if items <= 1 || self.workers.is_empty() {
            (0..items)
                .for_each(|item| job(Runner { thread: 0, previous: item.checked_sub(1) }, item));
        } else {
            self.spread(items, job);
        }
        self.running.store(false, Release);
        assert!(!self.shared.panicked.load(Relaxed), "a compute thread panicked");
    }

    fn spread(&self, items: usize, job: &Job) {
        let Shared { progress, queues, .. } = &*self.shared;
        // SAFETY: nothing is unfinished, so nothing reads the job; and nothing will once this
        // function returns, which it does only when nothing is unfinished again.
        unsafe { *progress.job.get() = std::mem::transmute::<&Job, &'static Job<'static>>(job) };
        progress.unfinished.store(items, Relaxed);
        for (thread, queue) in queues.iter().enumerate().rev() {
            let share = self.share(items, thread);
            queue.items.store(share.len() as u64 * ONE_ITEM + share.start as u64, SeqCst);
            if !share.is_empty() && queue.asleep.load(SeqCst) {
                self.workers[thread - 1].thread().unpark();
            }
        }
        self.shared.work(0);
        wait_until(|| progress.unfinished.load(Acquire) == 0, Duration::MAX);
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.shared.stopped.store(true, SeqCst);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            // A worker catches its items' panics, so there is nothing to report.
            let _ = worker.join();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use super::*;

    #[test]
    fn every_item_runs_once_and_knows_what_its_thread_ran_before() {
        for count in [1, 2, 5] {
            let threads = Threads::new(Some(count)).unwrap();
            let busy: Vec<_> = (0..count).map(|_| AtomicBool::new(false)).collect();
            for items in [0, 1, 2, 15, 16, 17, 783].repeat(30) {
                let runs: Vec<_> = (0..items).map(|_| AtomicUsize::new(0)).collect();
                let last: Vec<_> = (0..count).map(|_| Mutex::new(None)).collect();
                threads.run(items, &|Runner { thread, previous }, item| {
                    assert!(!busy[thread].swap(true, SeqCst));
                    assert_eq!(last[thread].lock().unwrap().replace(item), previous);
                    runs[item].fetch_add(1, SeqCst);
                    busy[thread].store(false, SeqCst);
                });
                assert!(runs.iter().all(|runs| runs.load(SeqCst) == 1));
            }
        }
    }

    #[test]
    fn an_items_panic_reaches_the_caller_after_the_others_end() {
        let (threads, ended) = (Threads::new(Some(3)).unwrap(), AtomicUsize::new(0));
        let job = |_, item| {
            assert_ne!(item, 16);
            ended.fetch_add(1, SeqCst);
        };
        assert!(catch_unwind(AssertUnwindSafe(|| threads.run(17, &job))).is_err());
        assert_eq!(ended.load(SeqCst), 16);
    }

    #[test]
    fn an_impossible_thread_count_is_refused() {
        for count in [0, MAX_THREADS + 1] {
            assert!(matches!(Threads::new(Some(count)), Err(Error::ThreadCount(n)) if n == count));
        }
    }
}
