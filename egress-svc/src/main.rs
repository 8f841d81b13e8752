fn main() -> std::process::ExitCode {
    bulkhead_egress::main()
}
