fn main() -> std::process::ExitCode {
    bulkhead_files::main()
}
