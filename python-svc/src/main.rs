fn main() -> std::process::ExitCode {
    bulkhead_alone::python::main(bulkhead_python::serve)
}
