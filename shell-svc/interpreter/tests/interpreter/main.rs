//! The real program, against stand-ins for its checkpoints.
#![cfg(test)]

mod checkpoints;
mod site;

#[test]
fn scratch() {
    let Ok(file) = std::env::var("CASES") else { return };
    for case in std::fs::read_to_string(file).unwrap().split("\n#\n") {
        let (send, done) = std::sync::mpsc::channel();
        let script = case.to_owned();
        let began = std::time::Instant::now();
        std::thread::spawn(move || send.send(site::difference(&script)));
        match done.recv_timeout(std::time::Duration::from_secs(25)) {
            Ok(Some(it)) => it.lines().for_each(|l| println!("{}", l.chars().take(1100).collect::<String>())),
            Ok(None) => {}
            Err(_) => println!("HANG {case}"),
        }
        if began.elapsed().as_secs() >= 2 { println!("SLOW {:?} {case}", began.elapsed()); }
    }
}
