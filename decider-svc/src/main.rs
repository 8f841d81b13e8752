fn main() -> std::process::ExitCode {
    bulkhead_bus::service::main("bulkhead-decider", bulkhead_decider::serve)
}
