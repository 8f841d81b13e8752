fn main() -> std::process::ExitCode {
    bulkhead_fleet::main()
}
