"""What a call does outside the program, judged by its names and by the use of its result."""

from enum import Enum, auto

from tree_sitter import Node

from tellwhy_lint.facts.names import chain_of, mentions, snake, vocabulary
from tellwhy_lint.facts.source import Source
from tellwhy_lint.syntax.control_flow import ancestors
from tellwhy_lint.syntax.values import Call, Member


class Effect(Enum):
    WRITE = auto()  # It stores or sends something.
    QUERY = auto()  # It asks a database, a model or another server.
    ACTION = auto()  # Its result is not used, so it is there for whatever else it does.


_WRITES = vocabulary("""
    save persist commit flush insert upsert write upload send publish enqueue charge refund revoke
    migrate
""")
# A list or a dict has these too, so they count only on a store, or when they are awaited.
_CHANGES = vocabulary("create update delete add put post patch")
_QUERIES = vocabulary("""
    fetch axios urlopen execute executemany query completion acompletion invoke ainvoke embed
""")
_STORES = vocabulary("db database session prisma sql cursor collection repo repository supabase")
_CLIENTS = vocabulary("client http httpx requests axios completions openai redis")
_IN_MEMORY = vocabulary("""
    append extend push unshift add insert update set setdefault setattr pop shift splice delete
    discard remove clear sort resolve sleep print then catch finally for_each
""")

_CLEANUP = vocabulary("""
    close aclose end rm rmtree rmdir unlink remove kill terminate cancel abort destroy release quit
    disconnect rollback cleanup clean stop shutdown dispose teardown unsubscribe unregister
""")
_TELEMETRY = vocabulary("""
    telemetry analytics track tracing trace span metric metrics gauge counter histogram instruments
    record log logger debug progress notice notices posthog sentry
""")
_PROBES = vocabulary("""
    is has can should supports exists check test detect try safe safely maybe optional alive ping
    probe health healthy wait
""")
_COMFORTS = vocabulary("""
    cache cached prefetch preload warm warmup typing reaction clipboard focus play scroll window
    document navigator stdout stderr
""")
_EXPENDABLE = _CLEANUP | _TELEMETRY | _PROBES | _COMFORTS
_BROWSER_STORAGE = {"localStorage", "sessionStorage"}
_WRAPPERS = {"await", "await_expression", "unary_expression", "parenthesized_expression"}


def effect_of(source: Source, call: Call) -> Effect | None:
    """None for a call that only computes a value, or whose work nobody would miss."""
    *owners, name = chain = chain_of(call)
    if any(map(is_expendable, chain)) or not _BROWSER_STORAGE.isdisjoint(owners):
        return None
    verb, receiver = snake(name).partition("_")[0], "_".join(owners)
    is_remote = mentions(receiver, _STORES | _CLIENTS)
    is_awaited = call.node.parent is not None and call.node.parent.type.startswith("await")
    if verb in _CHANGES and (is_remote or is_awaited):
        return Effect.WRITE
    if snake(name) in _IN_MEMORY and not is_awaited:
        return None
    if verb in _WRITES:
        return Effect.WRITE
    if snake(name) in _QUERIES or (is_remote and (is_awaited or name in ("get", "request"))):
        return Effect.QUERY
    return (
        Effect.ACTION if verb not in _IN_MEMORY and _is_result_unused(source, call.node) else None
    )


def is_cleanup(name: str) -> bool:
    return mentions(name, _CLEANUP) or name in ("del", "delete")


def is_expendable(name: str) -> bool:
    """Whether it names a clean-up, telemetry, a probe or a comfort such as a cache."""
    return mentions(name, _EXPENDABLE)


def _is_result_unused(source: Source, call: Node) -> bool:
    """It is a statement, alone or with just a handler after it."""
    is_followed = call.parent is not None and call.parent.type == "member_expression"
    match source.reader.value(call.parent.parent) if is_followed and call.parent else None:
        case Call(Member(_, "catch"), _, _, whole) | Call(Member(_, "then"), [_, _], _, whole):
            call = whole
    holder = next((each for each in ancestors(call) if each.type not in _WRAPPERS), call)
    return holder.type == "expression_statement"
