"""`[analytics]`."""

from tellwhy_services.settings.base import Section


class AnalyticsSection(Section):
    sinks: tuple[dict[str, object], ...] = ()
