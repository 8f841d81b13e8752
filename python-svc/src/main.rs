fn main() -> std::process::ExitCode {
    bulkhead_checkpoint::service::main("bulkhead-python", bulkhead_python::serve)
}
