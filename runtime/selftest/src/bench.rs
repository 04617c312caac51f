//! What the checks work with: the backend's values and stores, as numbers.

use std::ops::Range;

use plimsoll_engine::backend::{Backend, Fault};
use plimsoll_engine::probe::Probe;
use plimsoll_ir::plain::{Checkpoint, Evaluator, Stores, Table};
use plimsoll_ir::{Graph, Keep, StoreId, ValueId};

use crate::{Held, Planner, refused};

pub struct Bench<'a> {
    pub backend: &'a mut dyn Backend,
    pub graph: &'a Graph,
    pub checkpoint: &'a dyn Checkpoint,
    pub planner: Planner,
}

pub fn probe(backend: &mut dyn Backend) -> Result<&mut dyn Probe, Fault> {
    backend.probe().ok_or_else(|| Fault("the backend cannot run its ops one at a time".into()))
}

impl<'a> Bench<'a> {
    pub fn probe(&mut self) -> Result<&mut dyn Probe, Fault> {
        probe(self.backend)
    }

    pub fn evaluator(&self, layer: usize) -> Evaluator<'a> {
        Evaluator { layer, ..Evaluator::new(self.graph, self.checkpoint) }
    }

    /// Replaces a value's first rows.
    pub fn write(&mut self, value: ValueId, rows: &Table) -> Result<(), Fault> {
        let bytes = self.graph.values[value.0].element.encode(&rows.concat());
        self.probe()?.write(value, &bytes)
    }

    pub fn read(&mut self, value: ValueId, rows: Range<usize>) -> Result<Table, Fault> {
        let shape = &self.graph.values[value.0];
        let numbers = shape.element.decode(&self.probe()?.read(value, rows)?);
        Ok(numbers.chunks(shape.width as usize).map(<[f64]>::to_vec).collect())
    }

    /// Gives a sequence random rows in a layer's stores, from its first page up to `end`; or there a
    /// random state.
    pub fn invent(
        &mut self,
        layer: usize,
        (sequence, held): (usize, &Held),
        end: usize,
        stores: &mut Stores,
    ) -> Result<(), Fault> {
        let block = self.graph.block(layer);
        let (start, pages) = held.pages(self.graph.group_of(block), self.planner.page());
        let mut data = Vec::new();
        for position in end - block.keep().moved(end - start)..end {
            for (index, store) in block.stores.iter().enumerate() {
                let row = self.planner.noise(store.width() as usize, store.encoding.element);
                data.extend(store.encoding.element.encode(&row));
                stores.insert((sequence, StoreId(index), position), row);
            }
        }
        self.backend.import(pages, layer, end - start, &data).map_err(refused)
    }

    /// The rows that a sequence has in a layer's stores, from its first page up to `end`. Reading
    /// them checks that they were stamped.
    pub fn stored(
        &mut self,
        layer: usize,
        (sequence, held): (usize, &Held),
        end: usize,
        stores: &mut Stores,
    ) -> Result<(), Fault> {
        let block = self.graph.block(layer);
        let (start, pages) = held.pages(self.graph.group_of(block), self.planner.page());
        let pages = if block.keep() == Keep::Latest { &pages[pages.len() - 1..] } else { pages };
        let positions = end - block.keep().moved(end - start)..end;
        let mut data = vec![0; positions.len() * block.row_bytes() as usize];
        self.backend.export(pages, layer, end - start, &mut data).map_err(refused)?;
        let mut rest = &data[..];
        for position in positions {
            for (index, store) in block.stores.iter().enumerate() {
                let row;
                (row, rest) = rest.split_at(store.row_bytes() as usize);
                stores.insert(
                    (sequence, StoreId(index), position),
                    store.encoding.element.decode(row),
                );
            }
        }
        Ok(())
    }
}
