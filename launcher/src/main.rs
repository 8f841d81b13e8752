fn main() -> std::process::ExitCode {
    bulkhead_launcher::main()
}
