fn main() -> std::process::ExitCode {
    bulkhead_checkpoint::service::main("bulkhead-decider", bulkhead_decider::serve)
}
