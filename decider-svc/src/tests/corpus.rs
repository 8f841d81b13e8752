//! Dogwood's own cases, run on this crate's monitors, which skip and probe. They have their own
//! actions, so the library evaluates the rules around the clauses.

use bulkhead_policy::event;
use bulkhead_policy::history::Monitor;
use bulkhead_policy::policy::Clause;
use dogwood_language::cedar::Schema;
use dogwood_language::corpus::{self, CorpusTrace, TemporalCategory};
use dogwood_language::{
    Authorizer, Error, Event, EventSignature, LoweredPolicySet, PolicySchema, ServiceSchema,
    TemporalBindings, TemporalEngine, TemporalField, parse_trace,
};

#[derive(Default)]
struct Ours {
    clauses: Vec<(String, Clause, Monitor)>,
    last: Option<Event>,
}

impl TemporalEngine for Ours {
    fn prepare(
        &mut self,
        leaves: &[TemporalField],
        schema: &Schema,
        _: &[EventSignature],
    ) -> Result<(), Error> {
        for leaf in leaves {
            let clause = Clause::new(leaf, None);
            let monitor = Monitor::new(&clause, schema).unwrap();
            self.clauses.push((leaf.id.clone(), clause, monitor));
        }
        Ok(())
    }

    fn observe(&mut self, event: &Event) {
        let event = event::at(event.clone(), event.timestamp() * 1_000_000_000);
        for (_, _, monitor) in self.clauses.iter_mut().filter(|(_, clause, _)| clause.needs(&event))
        {
            monitor.record(&event);
        }
        self.last = Some(event);
    }

    fn evaluate(&mut self) -> Result<TemporalBindings, String> {
        let event = self.last.as_ref().unwrap();
        let verdict = |(id, clause, monitor): &mut (String, Clause, Monitor)| {
            Ok((id.clone(), monitor.verdict(clause, event).map_err(|error| error.to_string())?))
        };
        self.clauses.iter_mut().map(verdict).collect()
    }
}

/// Returns how many decisions were compared.
fn compare(
    name: &str,
    policy: &str,
    schema: &str,
    events: Option<&str>,
    traces: &[CorpusTrace],
) -> usize {
    let service = events
        .iter()
        .fold(ServiceSchema::builder(), |builder, text| builder.event_schema_str(text));
    let service = service.build().unwrap();
    let schema = PolicySchema::from_cedarschema_str(schema).unwrap();
    let lowered = || LoweredPolicySet::from_str(policy, &service, &schema).unwrap();
    let mut compared = 0;
    for trace in traces {
        let mut engines = [
            Authorizer::new(lowered()),
            Authorizer::builder(lowered()).temporal_engine(Ours::default()).build().unwrap(),
        ];
        for (index, event) in parse_trace(&trace.trace_log).unwrap().iter().enumerate() {
            let [stock, ours] = engines.each_mut().map(|engine| {
                engine.is_authorized(event).map(|response| {
                    let mut rules: Vec<_> =
                        response.diagnostics().reason().map(|rule| rule.rule_index).collect();
                    rules.sort();
                    (response.decision(), rules, response.diagnostics().errors().count())
                })
            });
            assert_eq!(ours, stock, "{name}, trace {}, event {index}", trace.index);
            compared += usize::from(stock.is_some());
        }
    }
    compared
}

#[test]
fn verdicts_and_rules_equal_the_stock_engines_on_its_corpus() {
    // This is the longest unit test by far, so it takes every core.
    let threads = std::thread::available_parallelism().unwrap().get();
    let share = |first| -> usize {
        let cases = corpus::temporal_cases();
        let passing = cases.iter().filter(|case| case.category == TemporalCategory::Passing);
        passing
            .skip(first)
            .step_by(threads)
            .map(|case| {
                let events = case.event_schema_src.as_deref();
                compare(&case.name, &case.policy_src, &case.schema_src, events, &case.traces)
            })
            .sum()
    };
    let compared: usize = std::thread::scope(|scope| {
        let shares: Vec<_> = (0..threads).map(|first| scope.spawn(move || share(first))).collect();
        shares.into_iter().map(|share| share.join().unwrap()).sum()
    });
    assert!(compared > 1000, "{compared}");
}
