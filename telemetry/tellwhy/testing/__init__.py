"""Help for testing a service's failures and its telemetry.

Under pytest, the fixtures `recorded` and `scripted_upstream` give the same with no set-up.
"""

from tellwhy.testing._recording import Recording, record
from tellwhy.testing._replies import Received, Reply
from tellwhy.testing._upstream import ScriptedUpstream

__all__ = ["Received", "Recording", "Reply", "ScriptedUpstream", "record"]
