fn main() -> std::process::ExitCode {
    bulkhead_console::main()
}
