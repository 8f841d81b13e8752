fn main() -> std::process::ExitCode {
    bulkhead_python::main()
}
