//! The scheduler's side of a hand-off: pages held for export, and sequences that await an import.

use std::time::Duration;

use super::Scheduler;
use crate::Failure;
use crate::backend::{Backend, Fault, TransferError};
use crate::faults::{Injection, injected};
use crate::gate::TenantId;
use crate::kv::Tables;
use crate::sequence::{Sequence, SequenceId, State};
use crate::step::PageRef;
use crate::transfer::{HoldId, Import, ImportEnd, Piece, PieceError, Source};

/// An ended sequence's pages. They still count against its tenant.
pub(super) struct Hold {
    tenant: TenantId,
    tables: Tables,
    /// The rows that were written, and how many of them are the prompt's.
    written: usize,
    rows: usize,
    expires: Duration,
    claim: Option<u64>,
}

impl Hold {
    /// A claimed hold is being sent, and does not expire.
    pub fn expiry(&self) -> Option<Duration> {
        self.claim.is_none().then_some(self.expires)
    }

    pub fn tables(&self) -> &Tables {
        &self.tables
    }
}

/// A piece's result, unless the device has failed.
type Moved<T> = Result<Result<T, PieceError>, Fault>;

impl Scheduler {
    /// Takes an ended sequence's pages, if it asked for that.
    pub(super) fn hold_pages(&mut self, sequence: &mut Sequence) {
        if let Some((id, lifetime)) = sequence.transfer.hold {
            // The other worker goes on from the prompt's last token.
            let resumed = sequence.written.min(sequence.prompt_len() - 1);
            self.kv.trim(&mut sequence.tables, sequence.tenant, resumed, self.now);
            self.holds.entry(id).or_insert_with(|| Hold {
                tenant: sequence.tenant,
                tables: std::mem::take(&mut sequence.tables),
                written: sequence.written,
                rows: sequence.written.min(sequence.prompt_len()),
                expires: self.now.saturating_add(lifetime),
                claim: None,
            });
        }
    }

    pub(super) fn expire_holds(&mut self) {
        self.holds.retain(|_, hold| {
            let expired = hold.expiry().is_some_and(|expiry| expiry <= self.now);
            if expired {
                self.kv.release(&mut hold.tables, hold.tenant, self.now);
            }
            !expired
        });
    }

    /// Frees an unclaimed hold, by the rule of [`Scheduler::is_richer`]. A flood that queues at
    /// a decode worker would otherwise pin this whole pool until its tickets expired.
    pub(super) fn drop_richer_hold(
        &mut self,
        tenant: TenantId,
        group: usize,
        wanted: usize,
    ) -> bool {
        let shelf = &self.kv.shelves[group];
        let richer = self.holds.iter().filter(|(_, hold)| {
            hold.claim.is_none()
                && self.is_richer(group, (hold.tenant, hold.tables[group].len()), (tenant, wanted))
        });
        let newest = richer.max_by_key(|(_, hold)| (shelf.used_by(hold.tenant), hold.expires));
        let newest = newest.map(|(id, _)| *id).and_then(|id| self.holds.remove(&id));
        newest.map(|mut hold| self.kv.release(&mut hold.tables, hold.tenant, self.now)).is_some()
    }

    pub fn claim(&mut self, id: HoldId, claim: u64) {
        if let Some(hold) = self.holds.get_mut(&id) {
            hold.claim.get_or_insert(claim);
        }
    }

    pub fn release(&mut self, id: HoldId, claim: u64) {
        if self.holds.get(&id).is_some_and(|hold| hold.claim == Some(claim))
            && let Some(mut hold) = self.holds.remove(&id)
        {
            self.kv.release(&mut hold.tables, hold.tenant, self.now);
        }
    }

    pub fn read(
        &mut self,
        backend: &mut dyn Backend,
        id: HoldId,
        claim: u64,
        piece: &Piece,
    ) -> Moved<Vec<u8>> {
        let Some(hold) = self.holds.get(&id).filter(|hold| hold.claim == Some(claim)) else {
            return Ok(Err(PieceError::Gone));
        };
        let Some((pages, rows, bytes)) =
            self.locate(&hold.tables, [hold.rows, hold.written], piece)
        else {
            return Ok(Err(PieceError::Misplaced));
        };
        let mut data = vec![0; bytes];
        let result = backend.export(&pages, piece.layer, rows, &mut data);
        if result == Err(TransferError::Stamp) {
            self.kv.distrust(&hold.tables);
        }
        Ok(self.interpret(result)?.map(|()| data))
    }

    pub fn write(
        &mut self,
        backend: &mut dyn Backend,
        id: SequenceId,
        piece: &Piece,
        data: &[u8],
    ) -> Moved<()> {
        let Some(index) = self.find(id) else { return Ok(Err(PieceError::Gone)) };
        let sequence = &self.running[index];
        let State::Importing(written) = &sequence.state else { return Ok(Err(PieceError::Gone)) };
        let located = self.locate(&sequence.tables, [sequence.prompt_len() - 1; 2], piece);
        let Some((pages, rows, _)) = located
            .filter(|(.., bytes)| *bytes == data.len() && written[piece.layer] == piece.rows.start)
        else {
            return Ok(Err(PieceError::Misplaced));
        };
        let result = self.interpret(backend.import(&pages, piece.layer, rows, data))?;
        if let (Ok(()), State::Importing(written)) = (result, &mut self.running[index].state) {
            written[piece.layer] = piece.rows.end;
        }
        Ok(result)
    }

    /// A piece's pages, what their stamps count of it, and its size, if it lies within the first
    /// `rows` of the `written` rows that the tables are for.
    fn locate(
        &self,
        tables: &Tables,
        [rows, written]: [usize; 2],
        piece: &Piece,
    ) -> Option<(Vec<PageRef>, usize, usize)> {
        let is_within = !piece.rows.is_empty() && piece.rows.end <= rows;
        let layer = self.layers.get(piece.layer).filter(|_| is_within)?;
        let (pages, counted) = self.kv.holding(tables, layer.keep, &piece.rows, written)?;
        Some((pages, counted, piece.rows.len() * layer.row_bytes))
    }

    fn interpret(&mut self, result: Result<(), TransferError>) -> Moved<()> {
        match result {
            Ok(()) => Ok(Ok(())),
            Err(TransferError::Fault(fault)) => Err(fault),
            Err(TransferError::Shape) => Ok(Err(PieceError::Misplaced)),
            Err(TransferError::Stamp) => {
                self.note_bad_stamp();
                Ok(Err(PieceError::Stamp))
            }
        }
    }

    /// Hands a sequence's pages to its source, if it has one.
    pub(super) fn begin_import(&mut self, index: usize) -> bool {
        let sequence = &mut self.running[index];
        let Some(source) = sequence.transfer.source.take() else { return false };
        let rows = sequence.written..sequence.prompt_len() - 1;
        let firsts =
            self.layers.iter().map(|layer| layer.keep.handed(rows.clone(), self.page).start);
        sequence.state = State::Importing(firsts.collect());
        source(Import {
            mailbox: self.mailbox.clone(),
            sequence: sequence.id,
            rows,
            page: self.page,
            layers: self.layers.clone(),
            end: ImportEnd::Abandoned,
        });
        true
    }

    pub fn tether(&mut self, id: SequenceId, guard: Box<dyn Send>) {
        if let Some(index) = self.find(id) {
            self.running[index].transfer.tether = Some(guard);
        }
    }

    /// Sets aside a sequence that was importing, and so has no step in flight.
    fn postpone(&mut self, index: usize) {
        let mut sequence = self.running.remove(index);
        self.tenants[sequence.tenant].running -= 1;
        self.kv.release(&mut sequence.tables, sequence.tenant, self.now);
        sequence.wait_again();
        self.postponed.insert(sequence.id, sequence);
    }

    pub fn resume(&mut self, id: SequenceId, source: Option<Source>) {
        let Some(mut sequence) = self.postponed.remove(&id) else { return };
        (sequence.transfer.interrupted, sequence.transfer.source) = (source.is_none(), source);
        self.activate(sequence.tenant, self.tenants[sequence.tenant].limits);
        self.tenants[sequence.tenant].waiting.insert(id, sequence);
    }

    /// The sequence goes on only with rows that were written here, whatever the peer says.
    pub fn end_import(&mut self, id: SequenceId, end: ImportEnd) {
        let Some(index) = self.find(id) else { return };
        let sequence = &mut self.running[index];
        let State::Importing(layers) = &sequence.state else { return };
        if end == ImportEnd::Postponed {
            return self.postpone(index);
        }
        let (expected, complete) = (sequence.prompt_len() - 1, end == ImportEnd::Complete);
        let written = match injected(Injection::NoLengths) {
            false => layers.iter().copied().min().unwrap_or(expected),
            true => expected,
        };
        if complete && written == expected {
            let imported = written - sequence.written;
            self.stats.imported_tokens += imported as u64;
            (sequence.state, sequence.written, sequence.scheduled) =
                (State::Active, written, written);
            if imported > 0 {
                sequence.seal(&mut self.kv, self.page);
            }
            return self.announce(index);
        }
        let missing = expected - sequence.written;
        if complete && sequence.transfer.recompute_limit.is_some_and(|most| missing > most as usize)
        {
            let (written, expected) = (written as u32, expected as u32);
            return self.end(index, Err(Failure::ShortKv { written, expected }));
        }
        // Its pages are scrubbed, and it starts again without a source.
        (sequence.state, sequence.transfer.interrupted) = (State::Preempted, true);
    }

    /// Ends a sequence that would compute more of its prompt than a decode worker may.
    pub(super) fn may_recompute(&mut self, index: usize) -> bool {
        let sequence = &self.running[index];
        let Some(limit) = sequence.transfer.recompute_limit else { return true };
        let tokens = (sequence.prompt_len() - 1 - sequence.written) as u32;
        if tokens > limit {
            let interrupted = sequence.transfer.interrupted;
            self.end(index, Err(Failure::HandOff { tokens, limit, interrupted }));
            return false;
        }
        self.stats.recomputed_tokens += tokens as u64;
        true
    }
}
