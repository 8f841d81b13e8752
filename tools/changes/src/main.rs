fn main() -> std::process::ExitCode {
    bulkhead_change_tools::main()
}
