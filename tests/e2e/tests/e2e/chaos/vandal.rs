//! Tampers with a running server's files, and afterwards accounts for every audit record.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::read_to_string;
use std::thread::sleep;
use std::time::Duration;

use fastrand::Rng;
use serde_json::Value;

use super::{HOSTILE, key};
use crate::harness::Server;
use crate::operator::{Folder, eventually, json_lines, signal};

pub struct Vandal<'a> {
    dir: &'a Folder,
    dice: Rng,
    pub keys: String,
    pub audit: String,
    /// Each audit file that was taken away, kept open, and whether it was deleted.
    taken: Vec<(File, bool)>,
}

fn keys(revoked: &str) -> String {
    let tenants = HOSTILE.into_iter().chain(["polite"]).filter(|tenant| *tenant != revoked);
    tenants.map(|tenant| format!("{tenant} {}\n", key(tenant))).collect()
}

impl<'a> Vandal<'a> {
    pub fn new(dir: &'a Folder, seed: u64) -> Self {
        let (keys, audit) = (dir.replace("keys/keys", keys("")), dir.path("audit/log"));
        Vandal { dir, dice: Rng::with_seed(seed), keys, audit, taken: Vec::new() }
    }

    /// Does one thing, and lets a moment pass.
    pub fn strike(&mut self, server: &Server) {
        // The first two take the audit log away, and later ones seldom: each keeps a descriptor.
        match if self.taken.len() < 2 { 0 } else { self.dice.usize(..4 + self.taken.len()) } {
            0 => self.take_the_audit_log(),
            other if other % 4 == 0 => signal(server, libc::SIGHUP),
            other => {
                let contents = [keys(""), keys("revoked"), keys("") + "// no comment\n"];
                self.dir.replace("keys/keys", &contents[other % 4 - 1]);
            }
        }
        sleep(Duration::from_millis(self.dice.u64(50..400)));
    }

    fn take_the_audit_log(&mut self) {
        let (file, deletes) = (File::open(&self.audit).unwrap(), self.taken.len() % 2 == 1);
        match deletes {
            true => fs::remove_file(&self.audit).unwrap(),
            false => {
                fs::rename(&self.audit, format!("{}.{}", self.audit, self.taken.len())).unwrap()
            }
        }
        self.taken.push((file, deletes));
        eventually("there was a new audit log", || fs::exists(&self.audit).unwrap());
    }

    /// Every admitted request has its two records, and gaps count exactly those in deleted files.
    /// Returns that count.
    pub fn check_the_audit(mut self, admitted: u64, polite: u64) -> u64 {
        self.taken.push((File::open(&self.audit).unwrap(), false));
        let (mut requests, mut deleted, mut counted) = (BTreeMap::<_, Vec<Value>>::new(), 0, 0);
        for (file, was_deleted) in self.taken {
            for record in json_lines(&read_to_string(file).unwrap()) {
                deleted += u64::from(was_deleted);
                match record["id"].as_str() {
                    Some(id) => requests.entry(id.to_owned()).or_default().push(record),
                    None => counted += record["removed"].as_u64().unwrap_or(0),
                }
            }
        }
        for records in requests.values() {
            let events: Vec<_> = records.iter().map(|record| &record["event"]).collect();
            assert_eq!(events, ["admit", "end"], "{records:?}");
        }
        let of_polite = requests.values().filter(|records| records[0]["tenant"] == "polite");
        assert_eq!(of_polite.count() as u64, polite);
        // A client that leaves while its first record is written has both, and was never admitted.
        assert!(requests.len() as u64 >= admitted, "{} of {admitted}", requests.len());
        assert_eq!(counted, deleted);
        counted
    }
}
