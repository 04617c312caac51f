//! The backend and its kernels on the simulator, with random weights. These tests need NVRTC.

mod compiler;
mod faults;
mod formats;
mod isolation;
mod pipeline;
mod shapes;
mod support;
