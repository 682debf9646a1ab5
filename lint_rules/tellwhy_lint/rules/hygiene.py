"""The rules about the gate itself: a guard that checks nothing must not look green."""

from tellwhy_lint.rules.rule import Rule

UNEXPLAINED = Rule(
    code="TW101",
    name="unexplained-ignore",
    summary="An ignore comment with no reason or no code.",
    why="The next reader cannot tell a decision from a shortcut.",
    instead="Write `tellwhy: ignore[CODE]` and then the reason.",
    bad="abort(502)  # tellwhy: ignore[TW001]\n",
    good="""\
abort(502)  # tellwhy: ignore[TW001] the load balancer drains a node only on this status
""",
)

UNUSED = Rule(
    code="TW102",
    name="unused-ignore",
    summary="An ignore comment that suppresses nothing.",
    why="It would hide the next real finding on its line.",
    instead="Remove the comment, or the code in it that no longer applies.",
    bad="""\
abort(503)  # tellwhy: ignore[TW001] the load balancer drains a node only on this status
""",
    good="abort(503)\n",
)

DEAD_GUARD = Rule(
    code="TW103",
    name="dead-guard",
    summary="A path of a boundary or custom rule that matches no file.",
    why="After a rename or a typo the guard checks nothing, and still looks green.",
    instead="Correct the path, which counts from the config file's folder, or remove it.",
)

UNCHECKED = Rule(
    code="TW104",
    name="unchecked-file",
    summary="A file that is too large, or that cannot be read or decoded.",
    why="No rule has seen this file.",
    instead="Repair the file, or name it in `extend_exclude`.",
)

RULES = (UNEXPLAINED, UNUSED, DEAD_GUARD, UNCHECKED)
