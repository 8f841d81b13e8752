fn main() -> std::process::ExitCode {
    bulkhead_alone::shell::main(bulkhead_shell::serve)
}
