fn main() -> std::process::ExitCode {
    match bulkhead_cli_args::Verb::of_this_process() {
        Some(verb) => bulkhead_decider::study(verb, bulkhead_launcher::describe_box),
        None => bulkhead_alone::decider::main(bulkhead_decider::serve),
    }
}
