fn main() -> std::process::ExitCode {
    bulkhead_checkpoint::service::main("bulkhead-shell", bulkhead_shell::serve)
}
