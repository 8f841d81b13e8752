fn main() -> std::process::ExitCode {
    bulkhead_checkpoint::service::main("bulkhead-git", bulkhead_git::serve)
}
