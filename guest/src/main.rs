fn main() -> std::process::ExitCode {
    bulkhead_interpreter::main()
}
