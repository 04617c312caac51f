//! An ahead-of-time-compiled LLM inference server.
//!
//! This is the one crate that a model crate depends on. Its whole `main.rs` is a call of [`main!`].
//! Deployments on a GPU need the `cuda` feature.
//!
//! Everything outside `__private` is a frozen façade: a later release may add to it, and takes
//! nothing away. So each name is listed, and the crates behind it are free to move and grow.

pub mod capacity;
pub mod embed;

/// Compiles a deployment into a `&'static` [`Deployment`], for embedding. It takes the same
/// arguments as [`main!`].
pub use plimsoll_macros::engine;
/// Compiles a deployment into a `main` function with the server's command line.
///
/// The first argument is the spec's path, relative to the crate's `Cargo.toml`. A second names the
/// deployment, if the file has several. A deployment that cannot hold what it promises is a compile
/// error.
pub use plimsoll_macros::main;
pub use plimsoll_server::deployment::Deployment;
pub use plimsoll_server::{LoadOptions, Model, Role};

/// What generated code uses. Any release may change it.
#[doc(hidden)]
pub mod __private {
    pub use plimsoll_capacity as capacity;
    pub use plimsoll_checkpoint::Weights;
    pub use plimsoll_command::main;
    pub use plimsoll_cpu as cpu;
    #[cfg(feature = "cuda")]
    pub use plimsoll_cuda as cuda;
    pub use plimsoll_server::deployment::{Formats, Loaded, Work, Worker, Workers};
}

#[cfg(feature = "cuda")]
#[doc(hidden)]
#[macro_export]
macro_rules! __with_cuda {
    ($loader:expr) => {
        $loader
    };
}

#[cfg(not(feature = "cuda"))]
#[doc(hidden)]
#[macro_export]
macro_rules! __with_cuda {
    ($loader:expr) => {{
        let missing: $crate::__private::Loaded = ::core::compile_error!(
            "this deployment runs on a GPU, so it needs the `cuda` feature of the `plimsoll` crate"
        );
        missing
    }};
}
