"""The rows that compare a box with one that has a tenth of the files, rules or
commands.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from commands import SMALL_COMMAND, SMALL_OUTPUT, write_small_file
from measure import Pair
from starts import box_start
from test_box import TestBox, Worker
from trees import PAUSE_SECONDS, Prepare

FACTOR = 10
RULES = 20
COMMANDS = 10
# The kinds take turns, and each is for an action that the small command raises.
RULE_KINDS = (
    ("fs:read", 'context.input.path like "*/secret-{}"'),
    ("shell:exec", 'context.input.program == "tool-{}"'),
)


def more_files(prepare: Prepare) -> Callable[[TestBox], AbstractContextManager[Pair]]:
    @contextmanager
    def set_up(test_box: TestBox) -> Iterator[Pair]:
        large, small = test_box.another("large"), test_box.another("small")
        long_job = prepare(large, FACTOR * test_box.sizes.files)
        short_job = prepare(small, test_box.sizes.files)
        with (
            large.box() as in_large,
            small.box() as in_small,
            long_job.audited(large, in_large) as ours,
            short_job.audited(small, in_small) as theirs,
        ):
            # Without the pause, only the shorter job would find its lookups still
            # cached.
            yield Pair(
                ours,
                theirs,
                long_job.expected,
                warm_up_runs=1,
                pause=PAUSE_SECONDS,
                expected_of_theirs=short_job.expected,
            )

    return set_up


def with_rules(parent: TestBox, count: int) -> TestBox:
    """Makes a box with `count` rules in all. They count down, so the last is `rule_0`."""
    test_box = parent.another(str(count))
    write_small_file(test_box)
    present = (test_box.home / "policy.dw").read_text().count("@id(")
    for number in reversed(range(count - present)):
        action, condition = RULE_KINDS[number % len(RULE_KINDS)]
        test_box.add_rules(
            f'@id("rule_{number}")\n'
            f'forbid (principal, action == Box::Action::"{action}", resource)\n'
            f"when {{ {condition.format(number)} }};\n"
        )
    return test_box


def check_last_rule(test_box: TestBox, boxed: Worker) -> None:
    boxed.check_refusal(test_box.project, "secret-0", "rule_0")


@contextmanager
def more_rules_at_start(test_box: TestBox) -> Iterator[Pair]:
    many, few = with_rules(test_box, FACTOR * RULES), with_rules(test_box, RULES)
    yield Pair(box_start(many), box_start(few), expected=[])
    for each in (many, few):
        with each.box() as boxed:
            check_last_rule(each, boxed)


@contextmanager
def more_rules_for_a_command(test_box: TestBox) -> Iterator[Pair]:
    many, few = with_rules(test_box, FACTOR * RULES), with_rules(test_box, RULES)
    with many.box() as under_many, few.box() as under_few:
        yield Pair(
            lambda: under_many.run(SMALL_COMMAND),
            lambda: under_few.run(SMALL_COMMAND),
            SMALL_OUTPUT,
        )
        check_last_rule(many, under_many)
        check_last_rule(few, under_few)


@contextmanager
def more_commands(test_box: TestBox) -> Iterator[Pair]:
    write_small_file(test_box)
    with test_box.box() as boxed:
        yield Pair(
            lambda: boxed.run(SMALL_COMMAND, FACTOR * COMMANDS),
            lambda: boxed.run(SMALL_COMMAND, COMMANDS),
            SMALL_OUTPUT * FACTOR * COMMANDS,
            warm_up_runs=1,
            expected_of_theirs=SMALL_OUTPUT * COMMANDS,
        )
