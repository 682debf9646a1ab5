"""Help for testing a service's failures."""

from tellwhy.testing._replies import Received, Reply
from tellwhy.testing._upstream import ScriptedUpstream

__all__ = ["Received", "Reply", "ScriptedUpstream"]
