"""The pytest fixtures."""

from collections.abc import Iterator

import pytest

from tellwhy import testing


@pytest.fixture
def recorded() -> Iterator[testing.Recording]:
    """The scrubbed `spans`, `logs` and `events` of this test, and `assert_no_secrets`."""
    with testing.record() as recording:
        yield recording


@pytest.fixture
def scripted_upstream() -> Iterator[testing.ScriptedUpstream]:
    """An OpenAI-compatible server on loopback. It succeeds until `script` says otherwise."""
    with testing.ScriptedUpstream() as upstream:
        yield upstream
