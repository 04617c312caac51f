//! The canonical form.

use super::*;

#[test]
fn a_canonical_spec_is_left_alone() {
    assert_eq!(formatted(SPEC).unwrap(), SPEC);
    assert_eq!(
        formatted(&format!("\u{feff}{}", SPEC.replace("  ", "\t").replace('\n', "\r\n"))).unwrap(),
        SPEC
    );
}

#[test]
fn comments_stay_wherever_they_were_written() {
    let untidy = r#"# 1
plimsoll 1 # 2


deployment Chat extends base # 3
{
model=Small;context # 4
 = 8192Tokens # 5
  headroom = 1 windows   # 6
  tenant{kv_share=50 % running=8} # 7
  redact = [ # 8
    email, # 9
    # 10
    phone ]
  worker { device = H200 # 11
   * 8 kv_pool = 1.5gib

   # 12
  }
  decode {   }
  layers 0,2 .. 9 step 3 {}
}
# 13"#;
    let tidy = formatted(untidy).unwrap();
    insta::assert_snapshot!(tidy);
    assert_eq!(formatted(&tidy).unwrap(), tidy);
}
