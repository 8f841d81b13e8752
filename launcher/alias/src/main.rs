fn main() -> std::process::ExitCode {
    bulkhead_alias::main()
}
