import json

import pytest

from sd_engines import EngineError
from sd_engines._models.registry import ARCHITECTURES
from sd_engines._runtime.step_cache.schedule import BUILT_IN, Schedule, Step, parse_schedule

SD15 = ARCHITECTURES["sd15"].blocks


def test_steps_follow_the_rule():
    schedule = parse_schedule({"every": 3, "first": 2, "last": 1, "also": [5]})
    assert [step for step in range(12) if schedule.computes(step, 12)] == [0, 1, 4, 5, 7, 10, 11]


@pytest.mark.parametrize(
    ("name", "steps"),
    [
        ("balanced", [0, 1, 3, 4, 6, 8, 10, 12, 14, 16, 19]),
        ("fast", [0, 2, 3, 5, 8, 10, 13, 16, 19]),
        ("balanced-v1", [*range(0, 20, 2), 19]),
        ("fast-v1", [0, 2, 4, 6, 8, 10, 13, 16, 19]),
    ],
)
def test_a_named_schedule_computes_these_of_20_steps(name, steps):
    """Infotexts name these, so a change needs a new `VERSION`."""
    schedule = parse_schedule(name)
    assert [step for step in range(20) if schedule.computes(step, 20)] == steps
    assert schedule.forecast == ("linear" if name.endswith("v1") else "fitted")
    assert parse_schedule(schedule.to_json()) == schedule


@pytest.mark.parametrize("count", [1, 2, 7, 30, 151])
def test_spaced_steps_run_from_the_first_to_the_last(count):
    steps = [step for step in range(count) if parse_schedule({"spacing": 3}).computes(step, count)]
    assert (steps[0], steps[-1], len(steps)) == (0, count - 1, 1 + (count + 1) // 3)


@pytest.mark.parametrize(("spacing", "computed"), [(1, 20), (1.2, 17), (1.5, 14)])
def test_a_close_spacing_loses_no_step_to_rounding(spacing, computed):
    assert sum(parse_schedule({"spacing": spacing}).computes(step, 20) for step in range(20)) == computed


def test_a_schedule_that_a_release_saved_keeps_its_forecast_at_any_number_of_steps():
    schedule = parse_schedule('{"every": [3], "first": 2}')
    assert (schedule.forecast, Step(schedule, None, 0, 1).refusal) == ("linear", None)
    assert schedule.to_json() == '{"every": [3], "first": 2}'


@pytest.mark.parametrize(
    ("patterns", "cut"),
    [
        (["*"], (1, 25)),
        (["*", "!output_blocks.-1"], (1, 24)),
        (["*", "!input_blocks.1", "!output_blocks.-1", "!output_blocks.-2"], (2, 23)),
        (["input_blocks.[4-5]", "middle_block"], (4, 6, 12, 13)),
    ],
)
def test_blocks_follow_the_patterns(patterns, cut):
    assert parse_schedule({"blocks": patterns}).cut(SD15) == cut


@pytest.mark.parametrize("layout", [name for name, each in ARCHITECTURES.items() if len(each.blocks) > 1])
def test_one_engine_serves_both_built_in_schedules(layout):
    blocks = ARCHITECTURES[layout].blocks
    assert {schedule.cut(blocks) for schedule in (*BUILT_IN.values(), Schedule())} == {(1, len(blocks))}


def test_a_schedule_may_be_a_mapping_a_text_or_a_file(tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    fields, file = {"every": 4, "blocks": ["middle_block"]}, tmp_path / "mine.json"
    file.write_text(json.dumps(fields), encoding="utf-8-sig")
    forms = fields, json.dumps(fields), file, str(file), "~/mine.json"
    assert set(map(parse_schedule, forms)) == {Schedule(("middle_block",), every=(4,))}
    assert parse_schedule("off") is None


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"spacing": 0.5}, "number from 1 up"),
        ('{"spacing": NaN}', "number from 1 up"),
        ({"spacing": 2, "every": 2}, "both every and spacing"),
        ({"forecast": ["fitted"]}, "linear or fitted"),
        ("quick", "Use off, balanced, fast"),
        (None, "no step cache None"),
        ("{every: 2}", "not JSON"),
        ({"evry": 2}, "no field 'evry'"),
        ({"every": 0}, "from 1 up"),
        ({"first": "2"}, "whole number"),
        ({"also": [1.5]}, "whole number"),
        ({"blocks": "middle_block"}, "Give a list"),
        ({"blocks": ["mid"]}, "'mid' fits no block. Use names from input_blocks.1 to output_blocks.11"),
        ({"blocks": ["*", "!*"]}, "no block to reuse"),
        ({"blocks": ["*", "!output_block.-1"]}, "'!output_block.-1' fits no block"),
        ({"every": 2.5}, "has 2.5 for every. Give a whole number"),
    ],
)
def test_a_mistake_is_explained(setting, message):
    with pytest.raises(EngineError, match=message):
        parse_schedule(setting).cut(SD15)
