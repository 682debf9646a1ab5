"""Callers that keep a gateway busy until they are told to stop, or it goes away."""

import contextlib
import threading
import time

import httpx2

from tests.support.gateway import CHAT


@contextlib.contextmanager
def load(*calls):
    """A thread for each `(url, key)`. Gives the growing list of `(time, response)`."""
    answers, stop = [], threading.Event()

    def call(url, key):
        headers = {"authorization": f"Bearer {key}"}
        with (
            httpx2.Client(trust_env=False, timeout=60) as http,
            contextlib.suppress(httpx2.TransportError),
        ):
            while not stop.wait(0.01):
                response = http.post(f"{url}/v1/chat/completions", json=CHAT, headers=headers)
                answers.append((time.time(), response))

    threads = [threading.Thread(target=call, args=one) for one in calls]
    for thread in threads:
        thread.start()
    try:
        yield answers
    finally:
        stop.set()
        for thread in threads:
            thread.join()


def ids(answers, before=float("inf")):
    return {response.headers["x-request-id"] for at, response in answers if at < before}
