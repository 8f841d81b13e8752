fn main() -> std::process::ExitCode {
    bulkhead_shell::main()
}
