//! Stream capture, and the calls that are illegal during it.

use std::collections::{BTreeMap, VecDeque};
use std::thread::{self, ThreadId};

use super::stream::{Op, Point};
use super::{Driver, Handle};
use crate::error::{Code, Error, Result};

/// Whose allocations a capture forbids.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CaptureMode {
    Global,
    ThreadLocal,
    Relaxed,
}

/// Filed under the stream on which it began.
pub struct Capture {
    number: Handle,
    mode: CaptureMode,
    thread: ThreadId,
    invalidated: bool,
    /// That stream and those that have joined it, each with its operations.
    branches: BTreeMap<Handle, Branch>,
}

#[derive(Default)]
struct Branch {
    ops: VecDeque<Op>,
    taken: usize,
}

impl Capture {
    /// Moves the operations before `point` into `graph`, each branch's as late as it may run.
    fn take_until(&mut self, point: Point, graph: &mut Vec<Op>) {
        while let Some(branch) = self.branches.get_mut(&point.stream)
            && branch.taken < point.position
            && let Some(op) = branch.ops.pop_front()
        {
            branch.taken += 1;
            match op {
                Op::Wait(point) => self.take_until(point, graph),
                op => graph.push(op),
            }
        }
    }
}

impl Driver {
    fn capture_of(&mut self, stream: Handle) -> Option<&mut Capture> {
        self.captures.values_mut().find(|capture| capture.branches.contains_key(&stream))
    }

    pub fn is_capturing(&mut self, stream: Handle) -> bool {
        self.capture_of(stream).is_some()
    }

    /// The API's `CUstreamCaptureStatus`.
    pub fn capture_status(&mut self, stream: Handle) -> u32 {
        self.capture_of(stream).map_or(0, |capture| 1 + u32::from(capture.invalidated))
    }

    pub(super) fn captured_point(&mut self, stream: Handle) -> Option<(Handle, Point)> {
        let capture = self.capture_of(stream)?;
        Some((capture.number, Point { stream, position: capture.branches[&stream].ops.len() }))
    }

    pub(super) fn invalidate(&mut self, stream: Handle, code: Code, action: &str) -> Error {
        if let Some(capture) = self.capture_of(stream) {
            capture.invalidated = true;
        }
        code.because(format!("illegal during capture: {action}"))
    }

    pub fn forbid_while_capturing(&mut self, stream: Handle, action: &str) -> Result<()> {
        if self.is_capturing(stream) {
            Err(self.invalidate(stream, Code::StreamCaptureUnsupported, action))
        } else {
            Ok(())
        }
    }

    /// Refuses a call that may synchronise, such as an allocation, if a capture's mode forbids it.
    pub fn forbid_during_captures(&mut self, action: &str) -> Result<()> {
        let forbidding = self.captures.iter().find(|(_, capture)| match capture.mode {
            CaptureMode::Global => true,
            CaptureMode::ThreadLocal => capture.thread == thread::current().id(),
            CaptureMode::Relaxed => false,
        });
        forbidding
            .map(|(&origin, _)| origin)
            .map_or(Ok(()), |origin| self.forbid_while_capturing(origin, action))
    }

    pub fn synchronise_context(&mut self, context: Handle) -> Result<()> {
        let capturing =
            self.captures.keys().copied().find(|origin| self.streams[origin].context == context);
        capturing.map_or(Ok(()), |origin| {
            self.forbid_while_capturing(origin, "synchronising the context")
        })?;
        self.drain_context(context);
        self.waited(context)
    }

    pub fn begin_capture(&mut self, stream: Handle, mode: CaptureMode) -> Result<()> {
        let (stream, context) = self.stream(stream)?;
        if stream == self.contexts[&context].default_stream {
            return Err(
                Code::StreamCaptureUnsupported.because("the default stream cannot be captured")
            );
        } else if self.is_capturing(stream) {
            return Err(Code::IllegalState.because("the stream is already being captured"));
        }
        let (number, branches) = (self.new_handle(), BTreeMap::from([(stream, Branch::default())]));
        self.captures.insert(
            stream,
            Capture { number, mode, thread: thread::current().id(), invalidated: false, branches },
        );
        Ok(())
    }

    pub(super) fn capture(&mut self, stream: Handle, op: Op) -> Result<()> {
        match op {
            Op::Upload { .. } => {
                self.forbid_while_capturing(stream, "copying from pageable memory")?
            }
            Op::Free(_) => self.forbid_while_capturing(stream, "freeing memory")?,
            Op::Graph(_) => self.forbid_while_capturing(stream, "launching a graph")?,
            _ => {}
        }
        let capture = self
            .capture_of(stream)
            .filter(|capture| !capture.invalidated)
            .ok_or_else(invalidated)?;
        capture.branches.entry(stream).or_default().ops.push_back(op);
        Ok(())
    }

    /// Makes `stream` wait for a captured event, which draws it into that capture.
    pub(super) fn join_capture(
        &mut self,
        stream: Handle,
        number: Handle,
        point: Point,
    ) -> Result<()> {
        if self.capture_of(stream).is_some_and(|own| own.number != number) {
            return Err(self.invalidate(
                stream,
                Code::StreamCaptureIsolation,
                "waiting for another capture's event",
            ));
        }
        let capture = self.captures.values_mut().find(|capture| capture.number == number);
        let capture = capture.ok_or_else(|| {
            Code::InvalidValue.because("the event was last recorded in a capture that has ended")
        })?;
        capture.branches.entry(stream).or_default().ops.push_back(Op::Wait(point));
        Ok(())
    }

    pub fn end_capture(&mut self, stream: Handle) -> Result<Handle> {
        let Some(mut capture) = self.captures.remove(&stream) else {
            let code = if self.is_capturing(stream) {
                Code::StreamCaptureUnmatched
            } else {
                Code::IllegalState
            };
            return Err(code.because("no capture began on this stream"));
        };
        if capture.invalidated {
            return Err(invalidated());
        }
        let mut graph = Vec::new();
        capture.take_until(Point { stream, position: usize::MAX }, &mut graph);
        if capture
            .branches
            .values()
            .flat_map(|branch| &branch.ops)
            .any(|op| !matches!(op, Op::Wait(_)))
        {
            return Err(Code::StreamCaptureUnjoined
                .because("illegal during capture: ending it before a forked stream rejoins"));
        }
        let handle = self.new_handle();
        self.graphs.insert(handle, graph.into());
        Ok(handle)
    }
}

fn invalidated() -> Error {
    Code::StreamCaptureInvalidated.because("an earlier illegal call invalidated the capture")
}
