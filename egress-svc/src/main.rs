fn main() -> std::process::ExitCode {
    bulkhead_alone::egress::main(bulkhead_egress::serve)
}
