fn main() -> std::process::ExitCode {
    match bulkhead_verbs::Ask::of_this_process() {
        Some(options) => bulkhead_score::ask(&options, bulkhead_launcher::find_model),
        None => bulkhead_alone::score::main(bulkhead_score::serve),
    }
}
