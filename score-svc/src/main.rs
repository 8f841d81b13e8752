fn main() -> std::process::ExitCode {
    bulkhead_checkpoint::service::main("bulkhead-score", bulkhead_score::serve)
}
