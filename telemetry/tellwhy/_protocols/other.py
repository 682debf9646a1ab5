"""Whatever else an upstream serves. We know its errors when we see them, and nothing more."""

from tellwhy._protocols.protocol import Completion, Document, Protocol, has_value


class Other(Protocol):
    name = "other"
    is_optional = False
    # Gemini's and Ollama's own APIs, whose answers a caller may hand to `diagnose`.
    telling_keys = frozenset({"candidates", "done"})

    def read(self, document: Document, completion: Completion) -> None:
        completion.is_answer = document.get("done") is True or has_value(document.get("candidates"))

    def error_in(self, document: Document) -> Document | None:
        # A job that failed, such as a batch, is a good answer to the question how it is doing.
        return None if "id" in document and "status" in document else super().error_in(document)


PROTOCOL = Other()
