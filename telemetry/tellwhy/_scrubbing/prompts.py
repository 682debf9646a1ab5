"""Prompts and completions: the attributes that hold them, and the errors that quote them."""

import re

from tellwhy._scrubbing.shapes import MARK, Found, screen

# Each name also stands for everything below it, as in `gen_ai.prompt.0.content`.
_CONTENT_ATTRIBUTES = (
    # OpenTelemetry, past and present, and OpenLLMetry
    r"gen_ai\.(?:prompt(?!\.(?:name|version))|completion|content|system_instructions|choice"
    r"|(?:input|output|request|response)\.messages|(?:system|user|assistant|tool)\.message"
    r"|tool\.call\.(?:arguments|result)|tool\.definitions|retrieval\.(?:query|documents)"
    r"|task\.(?:input|output)|event\.content)",
    r"traceloop\.(?:entity\.(?:input|output)|prompt\.template\w*)",
    # OpenInference
    r"(?:input|output)\.(?:value|images)",
    r"llm\.(?:(?:input|output)_messages|prompts?|completions?|choices|function_call|tools"
    r"|prompt_template\.(?:template|variables)|request\.functions)",
    r"embedding\.embeddings|retrieval\.documents|reranker\.(?:query|(?:input|output)_documents)",
    r"tool\.parameters|tool_call\.function\.arguments|message\.contents?",
    # LiteLLM's raw request and response
    r"llm\.\w+\.(?:messages|choices|input|prompt|system|content|contents|stringified_raw_response)",
    # Vercel's AI SDK
    r"ai\.(?:prompt|values?|embeddings?|(?:response|result)\.(?:text|object|toolCalls|reasoning)"
    r"|toolCall\.(?:args|result|input|output))",
    # Langfuse, MLflow, Logfire and Pydantic AI
    r"langfuse\.(?:observation|trace)\.(?:input|output)|mlflow\.span(?:Inputs|Outputs)",
    r"request_data|response_data|all_messages_events|pydantic_ai\.all_messages|final_result",
    r"flagged_input|prompt|completion|messages",
)
_CONTENT_ATTRIBUTE = re.compile(rf"(?:{'|'.join(_CONTENT_ATTRIBUTES)})(?:\.|\Z)")

_MAY_QUOTE = screen(("input", "messages", "failed_generation", "prompt"), r"""(?:['"]:|_value=)""")
_ECHO = re.compile(
    r"""['"](?:flagged_input|failed_generation|(?P<input>input)|prompt(?=['"]: ?['"])"""
    r"""|messages(?=['"]: ?\[\s{0,40}\{))['"]: ?|(?P<pydantic>input_value=)"""
)
_IS_VALIDATION_ERROR = re.compile(r"""['"](?:loc|msg|model)['"]""")
_TOKEN = re.compile(r""""(?:[^"\\]|\\.)*+"?|'(?:[^'\\]|\\.)*+'?|[\[\]{}]""", re.DOTALL)


def is_content_attribute(name: str) -> bool:
    return _CONTENT_ATTRIBUTE.match(name) is not None


def find_quoted_prompts(text: str, lowered: str) -> list[Found]:
    """Moderation input, a validation error's echo, and a request body that was printed."""
    if not _MAY_QUOTE.search(lowered):
        return []
    found = []
    repeats_input = _IS_VALIDATION_ERROR.search(text) is not None
    position = 0
    while field := _ECHO.search(text, position):
        start = position = field.end()
        if field["pydantic"]:
            # pydantic cuts the middle out of the value, so its quotes need not pair up.
            end = text.find(", input_type=", start)
            position = len(text) if end < 0 else end
        elif repeats_input or not field["input"]:
            position = _end_of_literal(text, start)
        if text[start:position].strip("\"'") not in ("", MARK):
            is_string = text[start] in "\"'" and text[position - 1] == text[start]
            found.append(Found(start + is_string, position - is_string, "prompt"))
    return found


def _end_of_literal(text: str, start: int) -> int:
    """Where the JSON or Python string, list or object at `start` ends. Numbers are left."""
    if not _TOKEN.match(text, start):
        return start
    depth = 0
    for token in _TOKEN.finditer(text, start):
        depth += (token[0] in "[{") - (token[0] in "]}")
        if depth == 0:
            return token.end()
    return len(text)
