"""All that is kept of a file once its syntax tree is gone. It depends on no other file."""

import msgspec

from tellwhy_lint.findings import Finding, Span


class Place(msgspec.Struct, frozen=True, array_like=True, gc=False):
    span: Span = Span()
    source: str = ""

    def finding(self, path: str, code: str, message: str) -> Finding:
        return Finding(path, self.span, code, message, self.source)


class Reference(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Something in another module. `path` leads to it, and is empty for the module itself."""

    module: str
    path: tuple[str, ...] = ()


class Report(msgspec.Struct, frozen=True, array_like=True, gc=False):
    place: Place
    code: str
    message: str


class Question(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A report that depends on the value of an imported constant."""

    place: Place
    code: str
    reference: Reference
    text_after: str


class ImportLine(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """`names` pairs each thing imported with the name that it gets here."""

    place: Place
    names: list[tuple[Reference, str]]


class Ignore(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """An ignore comment. `row` is the line of code that it speaks of."""

    place: Place
    row: int
    codes: list[str]
    has_reason: bool


class Summary(msgspec.Struct, array_like=True, gc=False):
    """`warning` tells of a file that was checked only in part, or left out on purpose."""

    reports: list[Report] = []
    questions: list[Question] = []
    imports: list[ImportLine] = []
    exports: dict[str, list[int | str | Reference]] = {}
    ignores: list[Ignore] = []
    warning: str = ""
