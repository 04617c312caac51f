//! NVRTC, loaded by its path. cudarc's binding loads it by name, and so would prefer any
//! `libnvrtc.so` on the system to the one that was chosen.

#![allow(unsafe_code)]

use std::ffi::{CString, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::ptr::{null, null_mut};

use libloading::Library;

type Program = *mut c_void;
type Text = *const c_char;
type Create =
    unsafe extern "C" fn(*mut Program, Text, Text, c_int, *const Text, *const Text) -> c_int;
type Compile = unsafe extern "C" fn(Program, c_int, *const Text) -> c_int;
type Destroy = unsafe extern "C" fn(*mut Program) -> c_int;

/// The two calls that fetch one of a program's outputs: its size, and its bytes.
type Output = (
    unsafe extern "C" fn(Program, *mut usize) -> c_int,
    unsafe extern "C" fn(Program, *mut u8) -> c_int,
);

pub(super) struct Nvrtc {
    create: Create,
    compile: Compile,
    destroy: Destroy,
    cubin: Output,
    log: Output,
    /// Keeps the functions above loaded.
    _libraries: Vec<Library>,
}

impl Nvrtc {
    pub fn load(path: &Path) -> Result<Nvrtc, String> {
        Nvrtc::bind(path).map_err(|error| {
            let cause = std::error::Error::source(&error).map(ToString::to_string);
            format!("cannot load {}: {}", path.display(), cause.unwrap_or(error.to_string()))
        })
    }

    fn bind(path: &Path) -> Result<Nvrtc, libloading::Error> {
        // NVRTC asks for its builtins by name, which finds them only if they are loaded already.
        let is_builtins = |path: &PathBuf| {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            name.starts_with("libnvrtc-builtins.so.13.")
        };
        let beside = path.parent().map(super::compiler::entries).unwrap_or_default();
        // SAFETY: these are NVIDIA's libraries, whose initialisers have no preconditions, and the
        // functions' types are those of `nvrtc.h`.
        unsafe {
            let builtins = beside.into_iter().filter(is_builtins).map(|path| Library::new(path));
            let builtins = builtins.collect::<Result<Vec<_>, _>>()?;
            let library = Library::new(path)?;
            Ok(Nvrtc {
                create: *library.get("nvrtcCreateProgram")?,
                compile: *library.get("nvrtcCompileProgram")?,
                destroy: *library.get("nvrtcDestroyProgram")?,
                cubin: (*library.get("nvrtcGetCUBINSize")?, *library.get("nvrtcGetCUBIN")?),
                log: (*library.get("nvrtcGetProgramLogSize")?, *library.get("nvrtcGetProgramLog")?),
                _libraries: builtins.into_iter().chain([library]).collect(),
            })
        }
    }

    /// The cubin, or NVRTC's status and log.
    pub fn compile(&self, source: &str, options: &[String]) -> Result<Vec<u8>, String> {
        let text = |text: &str| CString::new(text).map_err(|error| error.to_string());
        let source = text(source)?;
        let options = options.iter().map(|option| text(option)).collect::<Result<Vec<_>, _>>()?;
        let pointers: Vec<Text> = options.iter().map(|option| option.as_ptr()).collect();
        let succeeded = |status| if status == 0 { Ok(()) } else { Err(format!("status {status}")) };
        let mut program = null_mut();
        // SAFETY: `program` lives until it is destroyed here, and the strings outlive it. Each
        // output's buffer has the size that NVRTC asked for.
        unsafe {
            let name = c"kernel.cu".as_ptr();
            succeeded((self.create)(&mut program, source.as_ptr(), name, 0, null(), null()))?;
            let fetch = |(size_of, fill): Output| {
                let mut size = 0;
                succeeded(size_of(program, &mut size))?;
                let mut bytes = vec![0; size];
                succeeded(fill(program, bytes.as_mut_ptr())).map(|()| bytes)
            };
            let status = (self.compile)(program, pointers.len() as c_int, pointers.as_ptr());
            let cubin = succeeded(status).and_then(|()| fetch(self.cubin)).map_err(|status| {
                let log = fetch(self.log).unwrap_or_default();
                format!("{status}\n{}", String::from_utf8_lossy(&log).trim_end_matches('\0'))
            });
            (self.destroy)(&mut program);
            cubin
        }
    }
}
