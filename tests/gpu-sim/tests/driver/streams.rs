//! The driver's side: deferred work, graphs, counters, several devices and huge allocations.

use std::ptr::null_mut;

use cudarc::driver::sys::{self, CUgraphInstantiate_flags, CUstreamCaptureMode};
use cudarc::driver::{CudaGraph, DevicePtr, DeviceRepr, DriverError, PushKernelArg, result};

use crate::harness::{Gpu, assert_fails, shape};

const INCREMENT: &str = "KERNEL { data[T] += 1; }";

fn begin_capture(gpu: &Gpu) {
    gpu.stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL).unwrap();
}

fn end_capture(gpu: &Gpu) -> Result<Option<CudaGraph>, DriverError> {
    gpu.stream.end_capture(CUgraphInstantiate_flags(0))
}

#[test]
fn pinned_memory_is_read_and_written_only_when_the_host_waits() {
    let gpu = Gpu::new();
    let (kernel, data) = (gpu.kernel(INCREMENT), gpu.upload(&[0]));
    let (device, stream) = (data.device_ptr(&gpu.stream).0, gpu.stream.cu_stream());
    unsafe {
        let host = result::malloc_host(8, 0).unwrap().cast::<u32>();
        host.cast::<[u32; 2]>().write([10, 0]);
        sys::cuMemcpyHtoDAsync_v2(device, host.cast(), 4, stream).result().unwrap();
        gpu.launch(&kernel, shape(1, 1), &data).unwrap();
        sys::cuMemcpyDtoHAsync_v2(host.add(1).cast(), device, 4, stream).result().unwrap();
        let event = gpu.stream.record_event(None).unwrap();
        host.write_volatile(20);
        assert!(!event.is_complete());
        assert_eq!(host.add(1).read_volatile(), 0);
        event.synchronize().unwrap();
        assert_eq!(host.add(1).read_volatile(), 21);
    }
}

#[test]
fn another_stream_sees_work_only_after_waiting_for_its_event() {
    let gpu = Gpu::new();
    let (kernel, data, other) =
        (gpu.kernel(INCREMENT), gpu.upload(&[0]), gpu.context.new_stream().unwrap());
    gpu.launch(&kernel, shape(1, 1), &data).unwrap();
    let first = gpu.stream.record_event(None).unwrap();
    gpu.launch(&kernel, shape(1, 1), &data).unwrap();
    assert_eq!(other.clone_dtoh(&data).unwrap(), [0]);
    other.wait(&first).unwrap();
    assert_eq!(other.clone_dtoh(&data).unwrap(), [1]);
}

#[test]
fn a_graph_replays_its_kernels_and_is_counted_as_one_launch() {
    let gpu = Gpu::new();
    let (kernel, data) = (gpu.kernel(INCREMENT), gpu.upload(&[0; 17]));
    begin_capture(&gpu);
    (0..3).for_each(|_| gpu.launch(&kernel, shape(1, 17), &data).unwrap());
    let graph = end_capture(&gpu).unwrap().unwrap();
    let before = gpu.counters();
    (0..2).for_each(|_| graph.launch().unwrap());
    assert_eq!(gpu.stream.clone_dtoh(&data).unwrap(), [6; 17]);

    let after = gpu.counters();
    assert_eq!((after.graph_launches, after.kernel_launches, after.kernels), (2, 0, 6));
    assert_eq!(
        (
            after.synchronisations - before.synchronisations,
            after.allocations,
            after.bytes_allocated
        ),
        (1, 1, 68)
    );
    let mut loaded = 0;
    let read =
        unsafe { sys::culib().get::<extern "C" fn(&mut u64, u64) -> u32>("gpuSimBytesLoaded") };
    assert_eq!((read.unwrap()(&mut loaded, data.device_ptr(&gpu.stream).0), loaded), (0, 6 * 68));
}

#[test]
fn illegal_calls_invalidate_a_capture() {
    let gpu = Gpu::new();
    let (data, outside) = (gpu.upload(&[0]), gpu.stream.record_event(None).unwrap());
    let calls: [&dyn Fn() -> Result<(), DriverError>; 7] = [
        &|| gpu.stream.synchronize(),
        &|| gpu.context.synchronize(),
        &|| unsafe { result::malloc_sync(16) }.map(drop),
        &|| gpu.stream.clone_dtoh(&data).map(drop),
        &|| unsafe {
            result::memcpy_htod_async(
                data.device_ptr(&gpu.stream).0,
                &[1u32],
                gpu.stream.cu_stream(),
            )
        },
        &|| gpu.stream.wait(&outside),
        &|| gpu.stream.record_event(None)?.synchronize(),
    ];
    for call in calls {
        begin_capture(&gpu);
        assert_fails(call(), "illegal during capture");
        assert_fails(end_capture(&gpu), "invalidated");
    }
}

#[test]
fn a_stream_forked_in_a_capture_must_rejoin() {
    let gpu = Gpu::new();
    let (mut data, side) = (gpu.upload(&[7]), gpu.context.new_stream().unwrap());
    for rejoins in [false, true] {
        begin_capture(&gpu);
        side.join(&gpu.stream).unwrap();
        side.memset_zeros(&mut data).unwrap();
        if rejoins {
            gpu.stream.join(&side).unwrap();
            end_capture(&gpu).unwrap().unwrap().launch().unwrap();
        } else {
            assert_fails(end_capture(&gpu), "before a forked stream rejoins");
        }
        assert_eq!(gpu.stream.clone_dtoh(&data).unwrap(), [if rejoins { 0 } else { 7 }]);
    }
}

#[test]
fn an_overlapping_launch_must_wait_before_it_uses_earlier_results() {
    for (body, fault) in [
        ("WAIT; data[0] += 1;", false),
        ("u32 early = ((volatile u32*)data)[0]; WAIT; data[0] = early + 1;", true),
        ("data[0] = 2; WAIT;", true),
    ] {
        let gpu = Gpu::new();
        let source = format!(
            "#define WAIT asm volatile(\"griddepcontrol.wait;\" ::: \"memory\")\nKERNEL {{ {body} }}"
        );
        let (kernel, data) = (gpu.kernel(&source), gpu.upload(&[0]));
        unsafe {
            let mut overlap: sys::CUlaunchAttribute = std::mem::zeroed();
            overlap.id =
                sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
            overlap.value.programmaticStreamSerializationAllowed = 1;
            let config = sys::CUlaunchConfig {
                gridDimX: 1,
                gridDimY: 1,
                gridDimZ: 1,
                blockDimX: 1,
                blockDimY: 1,
                blockDimZ: 1,
                sharedMemBytes: 0,
                hStream: gpu.stream.cu_stream(),
                attrs: &raw mut overlap,
                numAttrs: 1,
            };
            let mut pointer = data.device_ptr(&gpu.stream).0;
            for _ in 0..2 {
                sys::cuLaunchKernelEx(
                    &config,
                    kernel.cu_function(),
                    [(&raw mut pointer).cast()].as_mut_ptr(),
                    null_mut(),
                )
                .result()
                .unwrap();
            }
        }
        match gpu.stream.clone_dtoh(&data) {
            outcome if fault => assert_fails(outcome, "before griddepcontrol.wait"),
            outcome => assert_eq!(outcome.unwrap(), [2]),
        }
    }
}

#[test]
fn a_peer_is_reached_by_a_copy_and_not_by_a_pointer() {
    let (near, far) = (Gpu::on(0), Gpu::on(1));
    let (source, mut target) = (near.upload(&[1, 2, 3]), far.upload(&[0; 3]));
    far.stream.memcpy_dtod(&source, &mut target).unwrap();
    assert_eq!(far.stream.clone_dtoh(&target).unwrap(), [1, 2, 3]);
    let (kernel, pointer) = (far.kernel(INCREMENT), source.device_ptr(&near.stream).0);
    unsafe { far.stream.launch_builder(&kernel).arg(&pointer).launch(shape(1, 3)) }.unwrap();
    assert_fails(far.stream.synchronize(), "on another device");
    assert_eq!(near.stream.clone_dtoh(&source).unwrap(), [1, 2, 3]);
}

#[test]
fn a_huge_allocation_is_sparse_and_addressed_with_64_bits() {
    const WORDS: usize = 18_000_000_000;
    let gpu = Gpu::new();
    let data = gpu.stream.alloc_zeros::<u32>(WORDS).unwrap();
    assert_fails(gpu.stream.alloc_zeros::<u32>(WORDS), "out of memory: 72000000000 bytes wanted");
    let kernel = gpu.kernel("KERNEL { data[T * 580645161ull] += T + 1; }");
    gpu.launch(&kernel, shape(1, 32), &data).unwrap();
    for lane in [0, 4, 31] {
        let at = lane * 580_645_161;
        assert_eq!(gpu.stream.clone_dtoh(&data.slice(at..at + 2)).unwrap(), [lane as u32 + 1, 0]);
    }
}

#[test]
fn freed_memory_is_out_of_bounds() {
    let gpu = Gpu::new();
    let kernel = gpu.kernel(INCREMENT);
    let pointer = gpu.upload(&[0]).device_ptr(&gpu.stream).0;
    unsafe { gpu.stream.launch_builder(&kernel).arg(&pointer).launch(shape(1, 1)) }.unwrap();
    assert_fails(gpu.stream.synchronize(), "which was freed");
}

#[test]
fn a_struct_parameter_keeps_its_layout() {
    #[repr(C)]
    struct Arguments(i8, u64, [u16; 3], f32);
    unsafe impl DeviceRepr for Arguments {}

    let gpu = Gpu::new();
    let kernel = gpu.kernel(
        r#"struct Arguments { signed char sign; u32* data; u16 table[3]; float scale; };
        extern "C" __global__ void k(char offset, const __grid_constant__ Arguments a) {
            a.data[T] = (int)(a.sign * a.table[T] * a.scale) + offset;
        }"#,
    );
    let data = gpu.upload(&[0; 3]);
    let arguments = Arguments(-1, data.device_ptr(&gpu.stream).0, [2, 4, 6], 0.5);
    unsafe { gpu.stream.launch_builder(&kernel).arg(&10u8).arg(&arguments).launch(shape(1, 3)) }
        .unwrap();
    assert_eq!(gpu.stream.clone_dtoh(&data).unwrap(), [9, 8, 7]);
}
