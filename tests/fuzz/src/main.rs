//! Drives the gateway's parsers with libFuzzer. The first argument is the corpus folder.
#![no_main]

use bulkhead_egress::fuzzing;

libfuzzer_sys::fuzz_target!(init: seed(), |input: &[u8]| fuzzing::check(input));

fn seed() {
    let Some(corpus) = std::env::args().skip(1).find(|word| !word.starts_with('-')) else { return };
    for (number, sample) in fuzzing::samples().enumerate() {
        // When one finding is replayed, the argument is a file.
        let _ = std::fs::write(format!("{corpus}/sample-{number}"), sample);
    }
}
