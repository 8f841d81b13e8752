use std::time::Duration;

use super::Fixture;
use crate::{Bytes, Cpus, Limits};

fn limits(fixture: &Fixture, line: &str) -> Limits {
    fixture.load(&format!("[limits]\n{line}")).unwrap_or_else(|error| panic!("{error}")).limits
}

#[test]
fn limits_are_read_as_people_type_them() {
    let fixture = Fixture::new();
    assert_eq!(fixture.load("").unwrap().limits, Limits::default());
    for (typed, bytes) in [
        ("'512MiB'", 512 << 20),
        ("'2G'", 2 << 30),
        ("'2 gi'", 2 << 30),
        ("'1.5GB'", 1_500_000_000),
        ("'.5g'", 512 << 20),
        ("268_435_456", 256 << 20),
        ("0x10000000", 256 << 20),
    ] {
        assert_eq!(limits(&fixture, &format!("memory = {typed}")).memory, Some(Bytes(bytes)));
    }
    for (typed, thousandths) in [("2", 2000), ("2.0", 2000), ("0.25", 250), ("'1.5'", 1500)] {
        assert_eq!(limits(&fixture, &format!("cpus = {typed}")).cpus, Some(Cpus(thousandths)));
    }
    for (typed, seconds) in
        [("'30m'", 1800), ("'5M'", 300), ("'1h 30min'", 5400), ("'1.5h'", 5400), ("90", 90)]
    {
        let time = limits(&fixture, &format!("wall_time = {typed}")).wall_time;
        assert_eq!(time, Some(Duration::from_secs(seconds)));
    }
    assert_eq!(limits(&fixture, "processes = 100").processes, Some(100));
}

#[test]
fn a_limit_that_makes_no_sense_is_refused_with_an_example() {
    let fixture = Fixture::new();
    for (key, values) in [
        ("memory", ["512", "'-1G'", "'1 gallon'", "'G'", "'1.2.3G'", "'99999999999T'", "true"]),
        ("processes", ["0", "7", "-9", "10.5", "'many'", "9999999999", "[]"]),
        ("cpus", ["0", "0.001", "-1", "inf", "nan", "'50%'", "5000"]),
        ("wall_time", ["0", "'0s'", "-5", "'soon'", "''", "'2years'", "01:30:00"]),
    ] {
        for value in values {
            let load = || fixture.load(&format!("[limits]\n{key} = {value}"));
            fixture.assert_refused(load(), &format!("`limits.{key}` is not a"));
            fixture.assert_refused(load(), &format!("fix: write it like `{key} = "));
        }
    }
    fixture.assert_refused(fixture.load("[limits]\ncpu = 1"), "did you mean `cpus`?");
}

#[test]
fn what_is_printed_reads_back_the_same() {
    let fixture = Fixture::new();
    let mut random = fastrand::Rng::with_seed(6);
    for _ in 0..300 {
        let unit = [1, 1000, 1 << 10, 1_000_000, 1 << 20][random.usize(..5)];
        let memory = Bytes(random.u64(16 << 20..1 << 30).next_multiple_of(unit) << random.u8(..16));
        let cpus = Cpus(random.u64(10..=1_024_000));
        let time = Duration::from_millis(random.u64(1..1 << 30));
        let spelled = humantime::format_duration(time);
        let read = limits(
            &fixture,
            &format!("memory = '{memory}'\ncpus = {cpus}\nwall_time = '{spelled}'"),
        );
        assert_eq!(
            (read.memory, read.cpus, read.wall_time),
            (Some(memory), Some(cpus), Some(time))
        );
    }
}

#[test]
fn any_text_is_refused_or_gives_a_limit_above_zero() {
    let fixture = Fixture::new();
    let mut random = fastrand::Rng::with_seed(7);
    let parts =
        ["0", "1", "99999999999999999999", ".", " ", "-", "e", "G", "i", "B", "m", "s", "é"];
    for _ in 0..2000 {
        let text: String =
            (0..random.usize(..6)).map(|_| parts[random.usize(..parts.len())]).collect();
        let key = ["memory", "processes", "cpus", "wall_time"][random.usize(..4)];
        match fixture.load(&format!("[limits]\n{key} = '{text}'")) {
            Ok(config) => {
                assert_ne!(config.limits, Limits::default());
                assert!(text.contains(['1', '9']) && !text.contains(['-', 'é']), "{text}");
            }
            refused => fixture.assert_refused(refused, &format!("`limits.{key}` is not a")),
        }
    }
}
