"""Each file's summary: from the cache while its bytes are the same, or worked out on all cores."""

import gc
import hashlib
import os
import signal
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path

import msgspec

from tellwhy_lint.analysis import summarise, unchecked
from tellwhy_lint.project.files import Files
from tellwhy_lint.settings import Settings
from tellwhy_lint.summary import Helper, Summary
from tellwhy_lint.syntax.parsing import Unreadable, read_bytes, size_of

_PARSERS = ("tree-sitter", "tree-sitter-python", "tree-sitter-javascript", "tree-sitter-typescript")


Helpers = Mapping[str, Helper]
# A path, the bytes that stand in for the file's if any, and the helpers that it imports.
_Job = tuple[str, bytes | None, Helpers]


class _Stored(msgspec.Struct, array_like=True):
    stamp: bytes
    entries: dict[bytes, tuple[bytes, dict[bytes, Summary]]]


def digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:16]


class Cache:
    """With no `folder` it lives in memory. A damaged or read-only cache costs only time.

    A file has a summary for each set of imported helpers that it was read with.
    """

    def __init__(self, folder: Path | None, settings: Settings) -> None:
        self._file = folder / "lint.msgpack" if folder else None
        self._stored = _Stored(_stamp(settings) if folder else b"", {})
        self._has_changed = False
        with suppress(OSError, msgspec.DecodeError, UnicodeDecodeError):
            data = self._file.read_bytes() if self._file else b""
            if (found := msgspec.msgpack.decode(data, type=_Stored)).stamp == self._stored.stamp:
                self._stored = found

    def has(self, path: str) -> bool:
        return os.fsencode(path) in self._stored.entries

    def get(self, path: str, content: bytes, helpers: Helpers) -> Summary | None:
        known, summaries = self._stored.entries.get(os.fsencode(path), (b"", {}))
        return summaries.get(_key(helpers)) if known == content else None

    def put(self, path: str, content: bytes, helpers: Helpers, summary: Summary) -> None:
        known, summaries = self._stored.entries.get(os.fsencode(path), (b"", {}))
        kept = summaries if known == content else {}
        self._stored.entries[os.fsencode(path)] = (content, kept | {_key(helpers): summary})
        self._has_changed = True

    def save(self) -> None:
        if self._file is None or not self._has_changed:
            return
        entries = self._stored.entries
        self._stored.entries = {p: e for p, e in entries.items() if os.access(p, os.F_OK)}
        with suppress(OSError):
            if not self._file.parent.exists():
                self._file.parent.mkdir(parents=True)
                self._file.with_name(".gitignore").write_text("*\n")
            replace_file(self._file, msgspec.msgpack.encode(self._stored))


def _key(helpers: Helpers) -> bytes:
    return digest(msgspec.msgpack.encode(helpers, order="sorted")) if helpers else b""


def replace_file(file: Path, data: bytes) -> None:
    """A reader sees the old bytes or the new, never a part."""
    draft = file.with_name(f".{file.name}.{os.getpid()}")
    try:
        draft.write_bytes(data)
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)


def _stamp(settings: Settings) -> bytes:
    """All else that a summary depends on: our own code, the parsers and some of the settings."""
    code = [file.read_bytes() for file in sorted(Path(__file__).parents[1].rglob("*.py"))]
    rules = [
        (r.description, r.pattern.pattern, r.paths.patterns, r.count) for r in settings.custom_rules
    ]
    names = map(sorted, (settings.selected, settings.envelope_names, settings.redactor_names))
    inputs = (settings.root, settings.approved_links, settings.follows_imports, rules, *names)
    return digest(b"".join(code) + ascii([*inputs, *map(version, _PARSERS)]).encode())


# Less source than this is done sooner than processes start.
_BYTES_PER_PROCESS = 250_000
# Each process can hold a syntax tree of some 100 MB.
_MAX_PROCESSES = 16


class Summaries:
    def __init__(self, files: Files, settings: Settings, cache: Cache) -> None:
        self._files = files
        self._settings = settings
        self._cache = cache
        self._known: dict[str, Summary] = {}
        self._pool: ProcessPoolExecutor | None = None
        self._pool_size = 0

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)

    def of(self, path: str) -> Summary:
        if path not in self._known:
            self.read([path])
        return self._known[path]

    def read(self, paths: Iterable[str]) -> None:
        self.read_with({path: {} for path in paths if path not in self._known})

    def read_with(self, helpers: Mapping[str, Helpers]) -> None:
        """Summarise each file anew, knowing these helpers."""
        sizes = {path: self._size_if_stale(path, each) for path, each in helpers.items()}
        # The largest go first, so that no core is left with one at the end.
        stale = sorted(filter(sizes.get, sizes), key=sizes.__getitem__, reverse=True)
        processes = min(sum(sizes.values()) // _BYTES_PER_PROCESS, len(stale), _cores())
        jobs = [(path, self._files.overlay.get(path), helpers[path]) for path in stale]
        for path, content, summary in self._work(jobs, processes):
            self._known[path] = summary
            if content and path not in self._files.overlay:
                self._cache.put(path, content, helpers[path], summary)

    def _size_if_stale(self, path: str, helpers: Helpers) -> int:
        try:
            if not self._cache.has(path) and path not in self._files.overlay:
                return size_of(path) + 1
            data = self._files.read(path)
        except Unreadable as error:
            self._known[path] = unchecked(error)
            return 0
        if summary := self._cache.get(path, digest(data), helpers):
            self._known[path] = summary
            return 0
        return len(data) + 1

    def _work(self, jobs: list[_Job], processes: int) -> Iterator[tuple[str, bytes, Summary]]:
        if processes < 2:
            yield from ((job[0], *_summarise(self._settings, job)) for job in jobs)
            return
        count = min(processes * 16, len(jobs))
        batches = [jobs[start::count] for start in range(count)]
        # The pool is kept: a later fork would start cold, and with a copy of every summary.
        if not self._pool or processes > self._pool_size:
            self.close()
            self._pool = ProcessPoolExecutor(processes, initializer=_prepare_process)
            self._pool_size = processes
        packed = self._pool.map(partial(_summarise_batch, self._settings), batches)
        for batch, data in zip(batches, packed, strict=True):
            found = msgspec.msgpack.decode(data, type=list[tuple[bytes, Summary]])
            yield from ((job[0], *each) for job, each in zip(batch, found, strict=True))


def _cores() -> int:
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count()
    return min(cores or 1, _MAX_PROCESSES)


def _prepare_process() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers Ctrl-C.
    gc.freeze()
    gc.disable()


def _summarise_batch(settings: Settings, jobs: list[_Job]) -> bytes:
    return msgspec.msgpack.encode([_summarise(settings, job) for job in jobs])


def _summarise(settings: Settings, job: _Job) -> tuple[bytes, Summary]:
    """The summary, and the digest of the very bytes that it was made from."""
    path, given, helpers = job
    try:
        data = read_bytes(path, given)
        return digest(data), summarise(path, data, settings, helpers)
    except Unreadable as error:
        return b"", unchecked(error)
    except Exception as error:  # One file must not cost the findings of all the others.
        return b"", unchecked(f"tellwhy failed on it with {type(error).__name__}")
    finally:
        gc.collect(0)  # The collector is off, and could not see how large a syntax tree is.
