"""`[alerts]`."""

from datetime import timedelta

from tellwhy_services.settings.base import Section, TimeSpan


class AlertsSection(Section):
    dark_after: TimeSpan = timedelta(minutes=15)
    recovered_after: TimeSpan = timedelta(minutes=2)
