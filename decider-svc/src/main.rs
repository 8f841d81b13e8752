fn main() -> std::process::ExitCode {
    bulkhead_alone::decider::main(bulkhead_decider::serve)
}
