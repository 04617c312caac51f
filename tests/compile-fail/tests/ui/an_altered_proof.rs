use plimsoll_capacity::{Capacity, Tokens};

fn widen(proof: &mut Capacity) {
    proof.promise.context = Tokens(1_048_576);
}

fn widen_through_the_getter(proof: &mut Capacity) {
    proof.promise().context = Tokens(1_048_576);
}

fn main() {}
