use std::ops::Range;

/// `WEIR_SEEDS=FROM..TO` runs other seeds.
pub fn seeds(usual_count: u64) -> Range<u64> {
    let Ok(range) = std::env::var("WEIR_SEEDS") else { return 0..usual_count };
    let (from, to) = range.split_once("..").expect("WEIR_SEEDS is FROM..TO");
    from.parse().unwrap()..to.parse().unwrap()
}
