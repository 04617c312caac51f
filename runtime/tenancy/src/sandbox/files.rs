//! Landlock's part: files, and the ports of TCP connections.

use std::fs;
use std::path::{self, Path, PathBuf};

use landlock::{
    ABI, Access, AccessFs, AccessNet, BitFlags, LandlockStatus, NetPort, RestrictSelfAttr,
    RestrictionStatus, Ruleset, RulesetAttr, RulesetCreatedAttr, RulesetError, RulesetStatus,
    path_beneath_rules,
};

use super::{Prepared, Sandbox};

/// The newest set of rights that this code knows to be safe to withhold.
const RIGHTS: ABI = ABI::V5;
/// What the standard library reads to count processors.
const SYSTEM: [&str; 3] = ["/proc/self", "/sys/devices/system/cpu", "/sys/fs/cgroup"];
const DRIVER_READS: [&str; 7] =
    ["/proc", "/sys", "/usr", "/lib", "/lib64", "/etc/ld.so.cache", "/dev/urandom"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    Loading,
    Serving,
}

/// Restricts this thread, and the others if the kernel can. `is_alone` says that there are none.
pub(super) fn restrict(sandbox: &Sandbox, stage: Stage, is_alone: bool) -> Prepared {
    match apply(sandbox, stage) {
        Ok(RestrictionStatus {
            ruleset: RulesetStatus::FullyEnforced | RulesetStatus::PartiallyEnforced,
            landlock: LandlockStatus::Available { effective_abi, .. },
            all_threads,
            ..
        }) if all_threads || is_alone => Prepared { writes: true, ports: effective_abi >= ABI::V4 },
        Ok(_) => Prepared::default(),
        Err(error) => {
            tracing::warn!(%error, "Landlock is not available");
            Prepared::default()
        }
    }
}

fn apply(sandbox: &Sandbox, stage: Stage) -> Result<RestrictionStatus, RulesetError> {
    let read = AccessFs::ReadFile | AccessFs::ReadDir;
    let append = read | AccessFs::WriteFile | AccessFs::MakeReg | AccessFs::Truncate;
    let device = read | AccessFs::WriteFile | AccessFs::Truncate | AccessFs::IoctlDev;
    let handled = match stage {
        Stage::Loading => AccessFs::from_all(RIGHTS) & !read,
        Stage::Serving => AccessFs::from_all(RIGHTS),
    };

    let mut grants: Vec<(Vec<PathBuf>, BitFlags<AccessFs>)> = vec![
        (SYSTEM.map(PathBuf::from).into(), read),
        (sandbox.read.iter().flat_map(|file| folders_on_the_way(file)).collect(), read),
        (
            sandbox.append.iter().filter_map(|file| folder(&file.canonicalize().ok()?)).collect(),
            append,
        ),
    ];
    if sandbox.cuda {
        grants.push((DRIVER_READS.map(PathBuf::from).into(), read));
        // The driver names its threads by writing to /proc.
        grants.push((vec!["/proc/self/task".into()], device));
        grants.push((driver_devices(), device));
    }

    let mut rules = Ruleset::default()
        .handle_access(handled)?
        .handle_access(AccessNet::ConnectTcp)?
        .create()?;
    for (paths, rights) in grants.into_iter().filter(|(_, rights)| rights.intersects(handled)) {
        // A path that does not exist is skipped.
        rules = rules.add_rules(path_beneath_rules(paths, rights & handled))?;
    }
    for &port in &sandbox.connect {
        rules = rules.add_rule(NetPort::new(port, AccessNet::ConnectTcp))?;
    }
    rules.all_threads(true)?.restrict_self()
}

/// The folders in which a rotation of this file may happen: its own, its target's, and that of
/// each link on its path. The root is left out unless the file itself is there.
fn folders_on_the_way(file: &Path) -> Vec<PathBuf> {
    let Ok(file) = path::absolute(file) else { return Vec::new() };
    let links = file.ancestors().filter(|part| part.is_symlink()).filter_map(folder);
    let target = file.canonicalize().ok().and_then(|target| folder(&target));
    links.filter(|folder| folder.parent().is_some()).chain(folder(&file)).chain(target).collect()
}

fn folder(file: &Path) -> Option<PathBuf> {
    file.parent().map(Path::to_owned)
}

/// `/dev/nvidia*`, and the device through which WSL reaches the card.
fn driver_devices() -> Vec<PathBuf> {
    let devices = fs::read_dir("/dev").into_iter().flatten().flatten();
    let nvidia =
        devices.filter(|device| device.file_name().to_string_lossy().starts_with("nvidia"));
    nvidia.map(|device| device.path()).chain(["/dev/dxg".into(), "/dev/null".into()]).collect()
}
