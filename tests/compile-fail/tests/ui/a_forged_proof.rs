use plimsoll_capacity::{Capacity, Promise};

fn forge(promise: Promise, other: Capacity) -> Capacity {
    Capacity { promise, ..other }
}

fn main() {}
