use crate::*;

const PAGE: Tokens = Tokens(16);

fn promise(context: u64, pool: u64) -> Promise {
    Promise {
        context: Tokens(context),
        positions: Tokens(1 << 20),
        headroom: 1,
        share: Share::WHOLE,
        pool: Tokens(pool),
        page: PAGE,
    }
}

#[test]
fn a_window_is_rounded_up_and_a_pool_down() {
    for (context, least) in [(1, 16), (15, 16), (16, 16), (17, 32), (783, 784)] {
        assert_eq!(promise(context, least).first_violation(&[]), None);
        let short = promise(context, least - 1).first_violation(&[]);
        assert!(matches!(short, Some(Violation::PoolTooSmall { .. })), "{context}: {short:?}");
    }
}

#[test]
fn the_incident_breaks_exactly_one_rule() {
    let broken = Violation::PoolTooSmall { needed: Pages(65_536), pool: Pages(42_580) };
    assert_eq!(promise(1_048_576, 681_280).violations(), [Some(broken), None, None, None, None]);
}

#[test]
fn each_window_of_headroom_is_rounded_on_its_own() {
    let two = |pool| Promise { headroom: 2, ..promise(17, pool) }.first_violation(&[]);
    assert_eq!(two(48), Some(Violation::PoolTooSmall { needed: Pages(4), pool: Pages(3) }));
    assert_eq!(two(64), None);
}

#[test]
fn a_share_must_hold_a_window() {
    let half = |pool| Promise { share: Share(5_000), ..promise(32, pool) }.first_violation(&[]);
    assert_eq!(half(48), Some(Violation::ShareTooSmall { needed: Pages(2), share: Pages(1) }));
    assert_eq!(half(64), None);
}

#[test]
fn the_largest_pool_fits_and_one_page_more_does_not() {
    let budget = Budget {
        memory: Bytes(1_000_003),
        weights: Bytes(500_000),
        page_bytes: Bytes(783),
        scratch: Bytes(1_717),
        reserve: Bytes(15),
    };
    let largest = tokens_in(budget.largest_pool(PAGE), PAGE).0;
    assert_eq!(budget.violation(&promise(16, largest)), None);
    assert!(budget.violation(&promise(16, largest + 16)).is_some());
}

#[test]
fn absurd_sizes_break_a_rule_instead_of_wrapping() {
    let huge = Promise { headroom: 1 << 60, ..promise(256, 256) };
    assert!(matches!(huge.first_violation(&[]), Some(Violation::PoolTooSmall { .. })));
    let endless = promise(16, u64::MAX).first_violation(&[]);
    assert!(matches!(endless, Some(Violation::TooManyPages { .. })));
    assert!(!fits_window(Tokens(u64::MAX), Tokens(2), Tokens(16)));
    assert_eq!(promise(0, 16).first_violation(&[]), Some(Violation::Zero));
}

#[test]
fn a_proof_lists_its_devices_in_order() {
    type Card<const WEIGHTS: u64> = Device<1_000, WEIGHTS, 10, 0, 0>;
    const THREE: Capacity =
        Fits::<Window<17, 17, 1, 10_000>, Pool<32, 16>, (Card<1>, (Card<2>, Card<3>))>::PROOF;
    assert!(THREE.devices().iter().map(|budget| budget.weights.0).eq([1, 2, 3]));
    assert_eq!((THREE.pool(), THREE.managed(), THREE.allocated()), (Pages(2), Pages(4), Pages(5)));
}

#[test]
fn the_most_pages_of_a_window_are_what_its_worst_position_needs() {
    for (rows, ahead) in [1, 2, 15, 16, 17, 37].into_iter().flat_map(|it| [(it, 1), (it, 17)]) {
        let keep = Keep::Last(rows);
        let held = |at: usize| (at + ahead).div_ceil(16) - keep.first_row(at) / 16;
        let most = keep.most_pages(Tokens(783), Tokens(ahead as u64), PAGE);
        assert_eq!((0..=783 - ahead).map(held).max(), Some(most.0 as usize), "{rows} {ahead}");
    }
}

#[test]
fn a_bounded_pool_holds_a_batch_within_kv_pool_and_never_less_than_the_rules_need() {
    let pool = |promise: Promise, batch| {
        let group = Group::new(Keep::Last(128), &promise, Tokens(64), batch, &[Bytes(1)]);
        assert_eq!((group.most, group.violation(&promise)), (Pages(17), None));
        group.pool.0
    };
    let roomy = promise(4_096, 1 << 20);
    assert_eq!([pool(roomy, 100), pool(promise(4_096, 4_096), 100)], [100 * 9 + 8, 256]);
    assert_eq!(pool(Promise { headroom: 3, ..roomy }, 1), 3 * 17);
    assert_eq!(pool(Promise { share: Share(700), ..roomy }, 1), 243);
}
