use plimsoll_capacity::{Bytes, Capacity, Device, Fits, Group, Keep, Pages, Pool, Tokens, Window};

const ROWS: Capacity = Fits::<Window<64, 64, 1, 10_000>, Pool<64, 16>, Device<99, 0, 9, 0, 0>>::PROOF;
const WINDOW: Group = Group::new(Keep::Last(17), ROWS.promise(), Tokens(8), 1, &[Bytes(6)]);

const FITS: Capacity = WINDOW.prove(ROWS);
const POOL: Capacity = Group { pool: Pages(2), ..WINDOW }.prove(ROWS);
const MEMORY: Capacity = Group { pool: Pages(4), ..WINDOW }.prove(ROWS);

fn main() {}
