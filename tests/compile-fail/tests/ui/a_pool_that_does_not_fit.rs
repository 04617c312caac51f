use plimsoll_capacity::{Agree, Agreement, Capacity, Device, Fits, Pool, Window};

type Roomy = Device<1_000_000, 0, 1, 0, 0>;

const POOL: Capacity = Fits::<Window<8_192, 8_192, 1, 10_000>, Pool<5_312, 16>, Roomy>::PROOF;
const SHARE: Capacity = Fits::<Window<8_192, 8_192, 1, 5_000>, Pool<8_192, 16>, Roomy>::PROOF;
const POSITIONS: Capacity = Fits::<Window<8_192, 2_048, 1, 10_000>, Pool<8_192, 16>, Roomy>::PROOF;
const MEMORY: Capacity =
    Fits::<Window<16, 16, 1, 10_000>, Pool<16, 16>, (Roomy, Device<100, 97, 1, 0, 0>)>::PROOF;
const LAYOUT: Agreement = Agree::<1, 2>::PROOF;

fn main() {}
