"""TW003: an import that breaks a boundary or a layer. `project/imports.py` finds them."""

from tellwhy_lint.rules.rule import Rule

RULE = Rule(
    code="TW003",
    name="tier-import",
    summary="An import that crosses `[[lint.boundaries]]`, or breaks `[[lint.layers]]`.",
    why="A tier that imports another loads its code and state, and cannot ship or fail alone.",
    instead="Move what both need into a module that imports neither, or talk over the wire.",
    bad="""\
# app/server/routes.py, with from = ["app/server"] and forbid = ["app/worker"]
from app.worker.queue import QUEUE_NAME
""",
    good="""\
# app/server/routes.py
from app.shared.names import QUEUE_NAME
""",
)
