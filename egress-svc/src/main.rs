fn main() -> std::process::ExitCode {
    bulkhead_checkpoint::service::main("bulkhead-egress", bulkhead_egress::serve)
}
