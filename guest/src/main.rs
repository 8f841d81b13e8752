//! The `bulkhead-interpreter` program, which is a shell or Python according to the name it is run
//! by.

fn main() -> std::process::ExitCode {
    bulkhead_interpreter::main()
}
