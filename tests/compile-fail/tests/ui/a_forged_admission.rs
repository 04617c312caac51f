use plimsoll_engine::Admitted;

fn forge(other: Admitted) -> Admitted {
    Admitted { sequences: Vec::new(), ..other }
}

fn main() {}
