fn main() -> std::process::ExitCode {
    bulkhead_alone::mcp::main(bulkhead_mcp::serve)
}
