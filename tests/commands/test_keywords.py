"""The flags, the job file's keys and the typed keywords are one set of options."""

import inspect
import pickle

import pytest

import silvic_ray
from silvic_ray import cli
from silvic_ray.spec import Job, Scoring
from silvic_ray.worker.results import outcome_of
from tests.nights import ROOT


def keywords(function):
    parameters = inspect.signature(function).parameters.values()
    return {p.name for p in parameters if p.kind is p.KEYWORD_ONLY and p.annotation is not p.empty}


def test_each_option_is_a_flag_a_typed_keyword_and_documented():
    options, manual = set(Job.__struct_fields__), (ROOT / "docs/options.md").read_text()
    assert keywords(silvic_ray.score) == options | {"config"}
    assert keywords(silvic_ray.score_dataset) == set(Scoring.__struct_fields__)
    flags = options - {"storage", "reason_groups", "levels", "models"}
    assert {flag.name for flag in cli.score.params} == flags | {"job_file"}
    assert [n for n in flags if f"| `--{n.replace('_', '-')}" not in manual] == []


@pytest.mark.parametrize("name", sorted(set(Job.__struct_fields__) - {"model"}))
def test_each_bad_value_is_told_its_form(name):
    with pytest.raises(silvic_ray.InputError, match=rf"option `{name}` is .*, but it must be \w"):
        Job.parse({"model": "m", "input": "a", "output": "b", name: [[]]})


@pytest.mark.parametrize("name", [name for name in silvic_ray.__all__ if name.endswith("Error")])
def test_an_error_keeps_its_class_and_facts_across_processes(name):
    def fail():
        raise getattr(silvic_ray, name)("it failed", row=7)

    error = pickle.loads(pickle.dumps(outcome_of(fail).error()))
    assert (type(error).__name__, str(error), error.row) == (name, "it failed", 7)
    assert f"`{error.kind}`" in (ROOT / "docs/operations.md").read_text()
