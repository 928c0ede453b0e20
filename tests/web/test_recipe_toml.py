import tomllib
from math import inf

from fermsense.model.recipe import parse_recipe
from fermsense.web.recipe_toml import format_recipe


def test_recipe_round_trips_through_toml():
    recipe = parse_recipe(
        {
            "targets": ['cell "dry" µ', "a.b"],
            "bounds": {"a.b": [0, inf]},
            "constants": {"24/017": {"strain": "K\\12", "volume": 1e-7}},
            "exclude_results": [{"batch": "7", "time_h": 1.5}],
            "data": {"files": [{"path": "runs/*.csv"}], "step": "5 min", "start": "2026-10-01T06:00:00"},
        }
    )
    assert parse_recipe(tomllib.loads(format_recipe(recipe, None))) == recipe
