"""Which statements can run after which. The grammars name these nodes alike, or nearly."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence

from tree_sitter import Node

from tellwhy_lint.syntax.parsing import start_of
from tellwhy_lint.syntax.reader import children

_BLOCKS = {"block", "statement_block", "module", "program", "switch_case", "switch_default"}
_EXITS = {"return_statement", "raise_statement", "throw_statement"}
_CATCHES = {"except_clause", "catch_clause"}
LOOPS = {"for_statement", "for_in_statement", "while_statement", "do_statement"}
_BROKEN_OUT_OF = {*LOOPS, "switch_statement"}
_BRANCHES = {"if_statement", "elif_clause", "else_clause", "case_clause", *_CATCHES}


def contains(outer: Node, inner: Node) -> bool:
    return outer.start_byte <= inner.start_byte and inner.end_byte <= outer.end_byte


def within(nodes: Sequence[Node], outer: Node) -> Sequence[Node]:
    """Those of the sorted `nodes` that start inside `outer`."""
    first = bisect_left(nodes, outer.start_byte, key=start_of)
    return nodes[first : bisect_left(nodes, outer.end_byte, first, key=start_of)]


def ancestors(node: Node) -> Iterator[Node]:
    while parent := node.parent:
        yield (node := parent)


def block_of(node: Node) -> Node:
    """The statements that run whenever `node` does. An `if` without braces is its own block."""
    for parent in ancestors(node):
        if parent.type in _BLOCKS:
            return parent
        if parent.type in _BRANCHES and not _is_condition(parent, node):
            return node
        node = parent
    return node


def ends_in_exit(branch: Node) -> bool:
    """Whether the statement after a branch's `if` is never reached through it."""
    last = children(branch)[-1] if branch.type in _BLOCKS and children(branch) else branch
    return last.type in (*_EXITS, "continue_statement", "break_statement")


def can_follow(first: Node, second: Node) -> bool:
    """Whether one pass through the code can run `first` and then `second`."""
    if first.start_byte > second.start_byte:
        return False
    for parent in ancestors(first):
        if contains(parent, second):
            return not _are_alternatives(parent, first, second)
        if parent.type in _EXITS or _leaves(parent, second):
            return False
        first = parent
    return True


def _leaves(block: Node, target: Node) -> bool:
    last = children(block)[-1] if block.type in _BLOCKS and block.named_child_count else None
    if last is None:
        return False
    if last.type == "continue_statement":
        return True
    if last.type == "break_statement":
        left = next((each for each in ancestors(block) if each.type in _BROKEN_OUT_OF), block)
        return contains(left, target)
    # What is raised in a `try` lands in its handlers.
    parent = block.parent
    is_tried = parent is not None and parent.type == "try_statement" and contains(parent, target)
    return last.type in _EXITS and not is_tried


def _are_alternatives(parent: Node, first: Node, second: Node) -> bool:
    if parent.type == "if_statement":
        return not _is_condition(parent, first)
    if first.type in _CATCHES:
        return any(arm.type in _CATCHES and contains(arm, second) for arm in parent.children)
    return first.type in ("case_clause", "switch_case")


def _is_condition(parent: Node, child: Node) -> bool:
    return parent.child_by_field_name("condition") == child


def conditions(node: Node) -> Iterator[tuple[Node, bool]]:
    """The tests that lead to `node`, innermost first, each with the outcome that it needs."""
    for parent in ancestors(node):
        if parent.type in ("if_statement", "elif_clause") and not _is_condition(parent, node):
            if test := parent.child_by_field_name("condition"):
                yield test, node.type not in ("else_clause", "elif_clause")
        elif parent.type in ("conditional_expression", "ternary_expression"):
            first, second, *_ = parts = children(parent)
            test = first if parent.type == "ternary_expression" else second
            if node != test:
                yield test, node != parts[-1]
        node = parent
