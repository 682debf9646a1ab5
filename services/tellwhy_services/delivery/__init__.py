"""Events from the store to the configured sinks."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

from tellwhy_services.delivery.courier import Courier
from tellwhy_services.delivery.opening import open_sink
from tellwhy_services.delivery.places import Lease
from tellwhy_services.errors import StoreUnavailable
from tellwhy_services.settings import Settings
from tellwhy_services.store import Store

# A send that takes longer is given up at a stop. Its events stay in the store.
_GRACE_S = 2


def job(settings: Settings, store: Store) -> Callable[[threading.Event], None]:
    """Serves each sink in threads of its own. A mistake in the set-up raises `SetupError` here."""
    couriers = [
        Courier(store, section, open_sink(settings, section), Lease(store, section.id))
        for section in settings.analytics.sinks
    ]

    def run(stop: threading.Event) -> None:
        tasks = [task for courier in couriers for task in (courier.run, courier.keep_lease)]
        threads = [threading.Thread(target=task, args=(stop,), daemon=True) for task in tasks]
        for thread in threads:
            thread.start()
        stop.wait()
        deadline = time.monotonic() + _GRACE_S
        for thread in threads:
            thread.join(deadline - time.monotonic())
        # Without the store, the leases run out by themselves.
        with suppress(StoreUnavailable):
            for courier in couriers:
                courier.hand_over()

    return run
