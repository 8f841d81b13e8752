fn main() -> std::process::ExitCode {
    bulkhead_credential::main()
}
