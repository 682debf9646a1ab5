from tellwhy_services.gateway.models import merge
from tellwhy_services.settings.gateway import ConnectionSection


def listing(*names, **fields):
    return {"data": [{"id": n} for n in names], "models": [{"slug": n} for n in names], **fields}


def test_every_field_of_a_merged_list_is_kept_and_lists_only_what_is_served():
    def serving(*models):
        return ConnectionSection(name="c", base_url="http://127.0.0.1:1/v1", models=models)

    first = [listing("a1", "hidden", has_more=True, last_id="hidden", tier=1), listing("a2")]
    second = [listing("a1", "b", tier=2, regions=["eu"])]

    merged = merge([(serving("a*"), first), (serving("*"), second)])

    fields = {"object": "list", "has_more": False, "last_id": "b", "tier": 1, "regions": ["eu"]}
    assert merged == listing("a1", "a2", "b", **fields)
