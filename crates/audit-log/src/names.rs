//! The names in the log's OTLP-JSON. Those that start with `strands` keep the log readable by
//! tools written for Strands Box.

/// The version of the `bulkhead.*` attributes, the value of [`FORMAT`].
pub const FORMAT_VERSION: &str = "1";

pub const POLICY_SCOPE: &str = "strands-box.policy";
pub const CONTROL_SCOPE: &str = "strands-box.control";
pub const DECISION_EVENT: &str = "strands.box.policy.decision";

// Attributes of the resource.
pub const SERVICE_NAME: &str = "service.name";
pub const BOX_NAME: &str = "strands.box.name";
pub const SOURCE: &str = "strands.box.source";
pub const RUN_ID: &str = "strands.box.run.id";
pub const FORMAT: &str = "bulkhead.log.version";
pub const CHAIN: &str = "bulkhead.log.chain";

// Attributes of a decision.
pub const PARENT_SPAN: &str = "strands.box.trace.parent_span_id";
pub const REQUEST_ID: &str = "strands.box.request.id";
pub const JSONRPC_ID: &str = "jsonrpc.request.id";
pub const PRINCIPAL: &str = "strands.box.policy.principal";
pub const ACTION: &str = "strands.box.policy.action";
pub const RESOURCE: &str = "strands.box.policy.resource";
pub const VERDICT: &str = "strands.box.policy.verdict";
pub const CAUSE: &str = "strands.box.policy.cause";
pub const ERROR_TYPE: &str = "error.type";
pub const REASON: &str = "strands.box.policy.reason";
pub const RULE: &str = "strands.box.policy.rule";
pub const CATEGORY: &str = "strands.box.policy.category";
pub const DESCRIPTION: &str = "strands.box.policy.description";
pub const FILE_PATH: &str = "file.path";
pub const SERVER_ADDRESS: &str = "server.address";
pub const SERVER_PORT: &str = "server.port";
pub const HTTP_METHOD: &str = "http.request.method";
pub const COMMAND: &str = "process.command";
pub const COMMAND_ARGS: &str = "process.command_args";
pub const WORKING_DIRECTORY: &str = "process.working_directory";
pub const DETERMINING_IDS: &str = "strands.box.policy.determining.ids";
pub const CALLER: &str = "bulkhead.caller";
pub const SUBCOMMAND: &str = "bulkhead.process.subcommand";
pub const FILE_OPERATION: &str = "bulkhead.file.operation";
pub const MOVED_FROM: &str = "bulkhead.file.moved_from";
pub const MOVED_TO: &str = "bulkhead.file.moved_to";
pub const FINDINGS: &str = "bulkhead.findings";
/// A score's name follows each of these two.
pub const SCORE: &str = "bulkhead.score.";
pub const SCORE_FAILURE: &str = "bulkhead.score_failure.";

// Attributes of a control record.
pub const CONTROL_OPERATION: &str = "strands.box.control.operation";
pub const CONTROL_OUTCOME: &str = "strands.box.control.outcome";
pub const CONTROL_SUBJECT: &str = "strands.box.control.subject";
pub const CONTROL_REASON: &str = "strands.box.control.reason";
pub const CONTROL_DETAIL: &str = "strands.box.control.detail";
pub const INPUT_TOKENS: &str = "gen_ai.usage.input_tokens";
pub const OUTPUT_TOKENS: &str = "gen_ai.usage.output_tokens";

// Values of [`CONTROL_OPERATION`] that readers look for.
pub const RULE_RESET: &str = "rule_reset";
pub const TOKENS_USED: &str = "tokens_used";

// Values of [`RULE`] when no rule of the policy decided.
pub const DEFAULT_DENY: &str = "<default-deny>";
pub const NO_PERMIT_NEEDED: &str = "<no-permit-needed>";
pub const NOT_EVALUATED: &str = "<not-evaluated>";

/// The causes of a denial after which the operation went on with a substitute for the host's file.
pub const MASKED: &str = "masked";
pub const HELD_FOR_REVIEW: &str = "held_for_review";

/// The gates of a path that a failed command names: the box does not have it, or has it on a read-only mount.
pub const OUTSIDE_BOX: &str = "outside-box";
pub const READ_ONLY: &str = "read-only";

/// In a rule's description, this comes before the name of its file.
pub const RULE_IS_IN: &str = "This rule is in ";
