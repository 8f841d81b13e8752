fn main() -> std::process::ExitCode {
    match bulkhead_cli_args::Ask::of_this_process() {
        Some(options) => bulkhead_score::ask(&options, bulkhead_launcher::find_model),
        None => bulkhead_alone::score::main(bulkhead_score::serve),
    }
}
