fn main() -> std::process::ExitCode {
    bulkhead_policy_tools::main()
}
