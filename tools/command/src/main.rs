//! The `bulkhead` program: the launcher, and the tools that run in its process. They are passed in
//! here because `launcher/` may not depend on `tools/`.
//!
//! `doctor` must run here, since it tests the rights that the host gives this very program, and has to
//! work when the other programs are missing. `demo` and `checkpoint verify` start their boxes with it.

fn main() -> std::process::ExitCode {
    bulkhead_launcher::main(&bulkhead_launcher::Tools {
        demo: bulkhead_demo::run,
        doctor: bulkhead_doctor::run,
        verify: bulkhead_verify::run,
    })
}
