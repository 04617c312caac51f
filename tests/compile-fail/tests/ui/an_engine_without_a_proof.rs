use plimsoll_capacity::Promise;
use plimsoll_engine::backend::BackendInfo;

// An engine takes every size from its backend's `capacity`, for which a mere promise will not do.
fn unproved(promise: Promise, info: BackendInfo) -> BackendInfo {
    BackendInfo { capacity: promise, ..info }
}

fn main() {}
