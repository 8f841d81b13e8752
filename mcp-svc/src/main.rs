fn main() -> std::process::ExitCode {
    bulkhead_mcp::main()
}
