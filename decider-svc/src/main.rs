fn main() -> std::process::ExitCode {
    bulkhead_decider::main()
}
