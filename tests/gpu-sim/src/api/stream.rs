//! Streams, events and graphs.

use std::sync::Arc;

use super::Out;
use crate::driver::{CaptureMode, Driver, Event, Handle, Op, look_up};
use crate::error::{Code, Result};

const STREAM_NON_BLOCKING: u32 = 1;
const EVENT_DISABLE_TIMING: u32 = 2;

fn destroy_graph(driver: &mut Driver, graph: Handle) -> Result<()> {
    look_up(&mut driver.graphs, graph, "graph")?;
    driver.graphs.remove(&graph);
    Ok(())
}

api! {
    fn cuStreamCreate(driver, out: Out<Handle>, flags: u32) {
        let context = driver.current()?;
        out.set(driver.create_stream(context, flags & STREAM_NON_BLOCKING == 0))
    }

    fn cuStreamDestroy_v2(driver, stream: Handle) {
        driver.destroy_stream(stream)
    }

    fn cuStreamSynchronize(driver, stream: Handle) {
        driver.synchronise_stream(stream)
    }

    fn cuStreamQuery(driver, stream: Handle) {
        driver.query_stream(stream)
    }

    fn cuStreamWaitEvent(driver, stream: Handle, event: Handle, _: u32) {
        driver.wait_for_event(stream, event)
    }

    fn cuEventCreate(driver, out: Out<Handle>, flags: u32) {
        let (context, handle) = (driver.current()?, driver.new_handle());
        driver.events.insert(handle, Event { context, timed: flags & EVENT_DISABLE_TIMING == 0, record: None });
        out.set(handle)
    }

    fn cuEventDestroy_v2(driver, event: Handle) {
        look_up(&mut driver.events, event, "event")?;
        driver.events.remove(&event);
        Ok(())
    }

    fn cuEventRecord(driver, event: Handle, stream: Handle) {
        driver.record_event(event, stream)
    }

    fn cuEventSynchronize(driver, event: Handle) {
        driver.await_event(event, true)
    }

    fn cuEventQuery(driver, event: Handle) {
        driver.await_event(event, false)
    }

    fn cuEventElapsedTime_v2(driver, milliseconds: Out<f32>, start: Handle, end: Handle) {
        milliseconds.set((driver.event_time(end)? - driver.event_time(start)?).as_secs_f32() * 1e3)
    }

    fn cuStreamBeginCapture_v2(driver, stream: Handle, mode: u32) {
        let modes = [CaptureMode::Global, CaptureMode::ThreadLocal, CaptureMode::Relaxed];
        let mode = modes.get(mode as usize).ok_or_else(|| Code::InvalidValue.because(format!("no capture mode {mode}")))?;
        driver.begin_capture(stream, *mode)
    }

    fn cuStreamIsCapturing(driver, stream: Handle, out: Out<u32>) {
        out.set(driver.capture_status(stream))
    }

    fn cuStreamEndCapture(driver, stream: Handle, out: Out<Handle>) {
        let graph = driver.end_capture(stream);
        out.set(*graph.as_ref().unwrap_or(&0))?;
        graph.map(drop)
    }

    fn cuGraphInstantiateWithFlags(driver, out: Out<Handle>, graph: Handle, _: u64) {
        let (ops, handle) = (Arc::clone(look_up(&mut driver.graphs, graph, "graph")?), driver.new_handle());
        driver.graphs.insert(handle, ops);
        out.set(handle)
    }

    fn cuGraphUpload(driver, graph: Handle, stream: Handle) {
        driver.stream(stream)?;
        look_up(&mut driver.graphs, graph, "graph").map(drop)
    }

    fn cuGraphLaunch(driver, graph: Handle, stream: Handle) {
        let ops = Arc::clone(look_up(&mut driver.graphs, graph, "graph")?);
        driver.enqueue(stream, Op::Graph(ops))
    }

    fn cuGraphDestroy(driver, graph: Handle) {
        destroy_graph(driver, graph)
    }

    fn cuGraphExecDestroy(driver, graph: Handle) {
        destroy_graph(driver, graph)
    }
}
