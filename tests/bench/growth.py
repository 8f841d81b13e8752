"""A box beside one with a tenth of the files, rules or commands."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from commands import SAYS, SMALL, write_small_file
from measure import Pair
from site_under_test import Site, Worker
from starts import box_start
from trees import PAUSE_SECONDS, Prepare

FACTOR = 10
RULES = 20
COMMANDS = 10
# The kinds take turns, and each is for an action that the small command raises.
RULE_KINDS = (
    ("fs:read", 'context.input.path like "*/secret-{}"'),
    ("shell:exec", 'context.input.program == "tool-{}"'),
)


def more_files(prepare: Prepare) -> Callable[[Site], AbstractContextManager[Pair]]:
    @contextmanager
    def set_up(site: Site) -> Iterator[Pair]:
        large, small = site.another("large"), site.another("small")
        long_job = prepare(large, FACTOR * site.sizes.files)
        short_job = prepare(small, site.sizes.files)
        with (
            large.box() as in_large,
            small.box() as in_small,
            long_job.audited(large, in_large) as ours,
            short_job.audited(small, in_small) as theirs,
        ):
            # Without the pause, only the shorter job would find its lookups still kept.
            yield Pair(
                ours,
                theirs,
                long_job.expected,
                warm_up_runs=1,
                pause=PAUSE_SECONDS,
                expected_of_theirs=short_job.expected,
            )

    return set_up


def with_rules(parent: Site, count: int) -> Site:
    """The added rules count down, so the last of every policy is `rule_0`."""
    site = parent.another(str(count))
    write_small_file(site)
    present = (site.home / "policy.dw").read_text().count("@id(")
    for number in reversed(range(count - present)):
        action, condition = RULE_KINDS[number % len(RULE_KINDS)]
        site.add_rules(
            f'@id("rule_{number}")\n'
            f'forbid (principal, action == Box::Action::"{action}", resource)\n'
            f"when {{ {condition.format(number)} }};\n"
        )
    return site


def check_last_rule(site: Site, boxed: Worker) -> None:
    boxed.check_refusal(site.project, "secret-0", "rule_0")


@contextmanager
def more_rules_at_start(site: Site) -> Iterator[Pair]:
    many, few = with_rules(site, FACTOR * RULES), with_rules(site, RULES)
    yield Pair(box_start(many), box_start(few), expected=[])
    for each in (many, few):
        with each.box() as boxed:
            check_last_rule(each, boxed)


@contextmanager
def more_rules_for_a_command(site: Site) -> Iterator[Pair]:
    many, few = with_rules(site, FACTOR * RULES), with_rules(site, RULES)
    with many.box() as under_many, few.box() as under_few:
        yield Pair(lambda: under_many.run(SMALL), lambda: under_few.run(SMALL), SAYS)
        check_last_rule(many, under_many)
        check_last_rule(few, under_few)


@contextmanager
def more_commands(site: Site) -> Iterator[Pair]:
    write_small_file(site)
    with site.box() as boxed:
        yield Pair(
            lambda: boxed.run(SMALL, FACTOR * COMMANDS),
            lambda: boxed.run(SMALL, COMMANDS),
            SAYS * FACTOR * COMMANDS,
            warm_up_runs=1,
            expected_of_theirs=SAYS * COMMANDS,
        )
