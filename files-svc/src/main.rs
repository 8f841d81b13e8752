fn main() -> std::process::ExitCode {
    bulkhead_alone::files::main(bulkhead_files::serve)
}
