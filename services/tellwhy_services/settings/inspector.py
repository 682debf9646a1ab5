"""`[inspector]`."""

from tellwhy_services.settings.base import Address, Listen, Section


class InspectorSection(Section):
    listen: Listen = Address("127.0.0.1", 4318)
