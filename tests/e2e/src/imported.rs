//! The command line of the deployment that `FIXTURE` names, among those that
//! `tests/reference/check_checkpoints.py` has just written.

fn main() -> std::process::ExitCode {
    plimsoll_fixtures::main(&include!(env!("IMPORTED_DEPLOYMENTS")))
}
