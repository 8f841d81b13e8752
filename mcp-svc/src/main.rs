fn main() -> std::process::ExitCode {
    bulkhead_checkpoint::service::main("bulkhead-mcp", bulkhead_mcp::serve)
}
