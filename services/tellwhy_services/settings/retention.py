"""`[retention]`."""

from tellwhy_services.settings.base import Section


class RetentionSection(Section):
    pass
