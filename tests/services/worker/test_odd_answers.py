"""Answers as real servers write them, byte for byte: what the worker reads, and what it repeats."""

import gzip
import json
import random
import secrets
import socketserver
import threading
import time
import zlib
from http.client import parse_headers

import httpx2
import openai
import pytest

from tellwhy import Failure
from tellwhy.testing import Reply
from tellwhy_services.worker import Client

KEY = "fake-worker-key-0001"
WORDS = [
    "Hi",
    " caf\xe9",
    " \U0001f600",
    "\ud83c",
    " \u2028",
    "\\n\n",
    " [DONE]",
    " quota exceeded",
]


class _Handler(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True

    def handle(self):
        self.rfile.readline()
        self.rfile.read(int(parse_headers(self.rfile)["content-length"]))
        for piece in self.server.queued.pop(0) if self.server.queued else self.server.pieces:
            if isinstance(piece, float):
                time.sleep(piece)
            else:
                self.wfile.write(piece)


@pytest.fixture(scope="module")
def raw():
    """Answers every request with its `pieces`: bytes, and pauses in seconds.

    Any answers that are `queued` go first, one for each request.
    """
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_address[1]}/v1"
        server.queued = []
        server.handle_error = lambda *_: None
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def odd_json(chance, document, *, indent=None):
    extras = [{}, {"error": None}, {"score": float("nan")}, {"big": 10**30}, {"usage": None}]
    document = chance.choice(extras) | document
    text = json.dumps(
        dict(chance.sample(list(document.items()), len(document))),
        ensure_ascii=chance.random() < 0.5,
        indent=indent,
        separators=chance.choice([(",", ":"), (" , ", " : ")]),
    )
    if chance.random() < 0.2:
        text = '{"id": "a repeated key", ' + text[1:]
    return text.encode(errors="backslashreplace")


def odd_body(chance, route):
    text = "".join(chance.choices(WORDS, k=3))
    body = odd_json(
        chance,
        json.loads(Reply.completion(text, route=route).body),
        indent=chance.choice([None, 2]),
    )
    return chance.choice([b"", b"\n\n \n", b"\xef\xbb\xbf"]) + body + chance.choice([b"", b"\r\n"])


def odd_stream(chance):
    end = chance.choice([b"\n", b"\r\n", b"\r"])
    chunks = [*map(Reply.chunk, chance.choices(WORDS, k=4)), Reply.chunk("", "stop")]
    documents = [json.loads(chunk.removeprefix("data: ")) for chunk in chunks]
    if chance.random() < 0.3:
        documents.insert(0, {"id": "", "choices": [], "prompt_filter_results": []})
    if chance.random() < 0.3:
        documents.append({"choices": [], "usage": {"prompt_tokens": 1, "completion_tokens": 4}})
    lines = []
    for document in documents:
        # After an id, the SDK takes a comment and its blank line for an event, and crashes.
        comment = [] if b"id: 7" in lines else [b": thinking", b""]
        lines += chance.choice([[], comment, [b":"], [b"retry: 5"]])
        lines += chance.choice([[], [b"event: message"], [b"id: 7"], [b"event: chunk"]])
        data = odd_json(chance, document, indent=chance.choice([None, None, 1]))
        lines += [chance.choice([b"data: ", b"data:"]) + line for line in data.split(b"\n")]
        lines += chance.choice([[b""], [b"x-field: 1", b""]])
    lines += chance.choice([[b"data: [DONE]", b""], [b"data:[DONE]"], []])
    return end.join(lines) + end


def odd_response(chance, body, labels):
    headers = [f"content-type: {label}" for label in chance.choice(labels)]
    headers += chance.choice(
        [[], [f"x-policy: {'b' * 40_000}"], [f"x-{n}: {n}" for n in range(300)], ["x-a: \xe9"]]
    )
    if coding := chance.choice([None, None, "gzip", "deflate", "identity"]):
        body = {"gzip": gzip.compress, "deflate": zlib.compress}.get(coding, bytes)(body)
        headers.append(f"Content-Encoding: {coding}")
    framing = chance.choice(["length", "chunked", "close"])
    if framing == "length":
        headers.append(f"Content-Length: {len(body)}")
    elif framing == "chunked":
        headers.append("Transfer-Encoding: chunked")
        extension, trailer = chance.choice([b"", b";a=b"]), chance.choice([b"", b"x-sum: 1\r\n"])
        chunks = [b"%X%s\r\n%s\r\n" % (len(one), extension, one) for one in split(chance, body)]
        body = b"".join(chunks) + b"0\r\n" + trailer + b"\r\n"
    first = chance.choice(["", "", "HTTP/1.1 103 Early Hints\r\nlink: </a>\r\n\r\n"])
    first += chance.choice(
        ["HTTP/1.1 200 OK", "HTTP/1.1 200", "HTTP/1.0 200 Fine", "HTTP/1.1 201 "]
    )
    head = "\r\n".join([first, *headers, "connection: close", "", ""]).encode("latin-1")
    return [step for piece in (head, *split(chance, body)) for step in (piece, 0.001)]


def split(chance, data):
    cuts = sorted(chance.sample(range(1, len(data)), 4))
    return [data[start:end] for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True)]


def test_what_the_stock_sdk_reads_the_worker_reads_the_same(raw, tmp_path):
    sdk = openai.OpenAI(base_url=raw.url, api_key=KEY, max_retries=0)
    worker = Client(raw.url, KEY, "m", tmp_path, sleep=lambda _: pytest.fail("It retried."))
    asked = {"model": "m", "messages": []}
    as_json = [["application/json"], ["Application/JSON; charset=UTF-8"], ["text/plain"], []]
    as_events = [["text/event-stream"], ["text/event-stream;charset=utf-8"]]

    def stream():
        chunks = sdk.chat.completions.create(**asked, stream=True)
        return [one.choices[0].delta.content if one.choices else "" for one in chunks]

    cases = [
        (
            lambda chance: odd_body(chance, "/v1/chat/completions"),
            lambda: sdk.chat.completions.create(**asked).choices[0].message.content,
            lambda: worker.chat("Hi").text,
        ),
        (
            lambda chance: odd_body(chance, "/v1/embeddings"),
            lambda: sdk.embeddings.create(model="m", input="Hi").data[0].embedding,
            lambda: worker.embeddings("Hi").body["data"][0]["embedding"],
        ),
        (odd_stream, stream, lambda: [one.text for one in worker.chat_stream("Hi")]),
    ]
    with sdk, worker:
        for seed in range(150):
            chance, (body, by_sdk, by_worker) = random.Random(seed), cases[seed % len(cases)]
            raw.pieces = odd_response(chance, body(chance), as_json + as_events)
            assert by_worker() == by_sdk(), seed


@pytest.mark.parametrize("route", ["/v1/responses", "/v1/messages"])
def test_a_job_keeps_the_answer_that_the_stock_sdk_reads(raw, cli, route):
    seeds = range(40)

    def answer(seed):
        chance = random.Random(f"{route} {seed}")
        labels = [["application/json"], ["text/plain"], ["text/event-stream"], []]
        return odd_response(chance, odd_body(chance, route), labels)

    with openai.OpenAI(base_url=raw.url, api_key=KEY, max_retries=0) as sdk:
        path, expected = route.removeprefix("/v1"), []
        for seed in seeds:
            raw.pieces = answer(seed)
            expected.append(sdk.post(path, body={}, cast_to=httpx2.Response).json())
    raw.queued = [answer(seed) for seed in seeds]
    jobs = (json.dumps({"custom_id": str(seed), "url": route, "body": {}}) for seed in seeds)
    env = {"TELLWHY_BASE_URL": raw.url, "TELLWHY_API_KEY": KEY, "TELLWHY_MODEL": "m"}
    arguments = ("-", "--out", "results.jsonl", "--concurrency", "1")

    ran = cli("worker", "run", *arguments, env=env, input="\n".join(jobs))

    assert ran.returncode == 0, ran.stderr
    lines = (cli.folder / "results.jsonl").read_bytes().splitlines()
    kept = [json.loads(line)["response"]["body"] for line in lines]
    assert list(map(text_of, kept)) == list(map(text_of, expected))


def text_of(body):
    return (body["output"][0] if "output" in body else body)["content"][0]["text"]


def test_a_stream_in_place_of_a_whole_answer_is_a_failure_but_not_the_reverse(upstream, tmp_path):
    with Client(upstream.url, KEY, "m", tmp_path, sleep=lambda _: None) as worker:
        upstream.script(Reply.completion("Whole."))
        assert [one.text for one in worker.chat_stream("Hi")] == ["Whole."]
        upstream.script(Reply.streamed_completion())
        with pytest.raises(Failure, match="not one JSON object"):
            worker.chat("Hi")


def test_neither_a_key_nor_a_completion_reaches_results_ledger_or_log(raw, cli, tmp_path, recorded):
    key, completion = secrets.token_hex(12), f"Dear diary, {secrets.token_hex(8)}"
    head = f"HTTP/1.1 %d OK\r\nconnection: close\r\nx-request-id: {key}\r\n%s\r\n"
    chunked = head % (200, "transfer-encoding: chunked\r\n")
    said = []
    with Client(raw.url, key, "m", tmp_path, sleep=lambda _: None) as worker:
        for answer in [
            head % (200, "content-type: text/plain\r\n") + completion,
            head % (200, "") + Reply.completion(completion).body[:-9],
            head % (200, "") + f"data: {completion}\n\n",
            f"{chunked}{completion}\r\n",
            f"{chunked}2\r\n{{ {completion}\r\n0\r\n\r\n",
            f"{chunked}2\r\n{{}}\r\n0\r\n{completion}\r\n\r\n",
            f"{completion}\r\n\r\n",
        ]:
            raw.pieces = [answer.encode()]
            with pytest.raises(Failure) as raised:
                worker.chat("Hi")
            said += [str(raised.value), (tmp_path / "health.json").read_text()]
    recorded.assert_no_secrets(key, completion[-16:])

    env = {"TELLWHY_BASE_URL": raw.url, "TELLWHY_API_KEY": key, "TELLWHY_MODEL": "m"}
    for status, body in [(200, Reply.completion().body), (400, "No.")]:
        raw.pieces = [(head % (status, "") + body).encode()]
        job = json.dumps({"custom_id": str(status), "body": {}})
        ran = cli("worker", "run", "-", "--out", "results.jsonl", env=env, input=job)
        said += [ran.stdout, ran.stderr]
    assert (cli.folder / "results.jsonl").read_text().count("\n") == 2
    said += [path.read_text() for path in cli.folder.rglob("*.json*")]
    assert [text for text in said if key in text or completion[-16:] in text] == []
