fn main() -> std::process::ExitCode {
    bulkhead_checkpoint::service::main("bulkhead-files", bulkhead_files::serve)
}
