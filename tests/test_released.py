"""All that release b9cbcb6 made public still works. There may be more, but never less.

`scripts/tools/record_released.py` made the record by running that release. Never record it again
from later code. The stored formats have tests of their own, beside the two `format_1` folders.
"""

import json
from functools import cache, reduce

import pytest
import yaml

import jaxbatch
from jaxbatch.config import EngineConfig, read_config_file
from scripts.tools import record_released as today
from tests.support.processes import ROOT


@pytest.fixture(scope="module")
def released(record):
    return record("released")


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return cache(lambda name: today.write_model(tmp_path_factory.mktemp(name), name))


def broken(then, now, keeps=lambda then, now: then == now):
    """What is gone or has changed, by name."""
    now = json.loads(json.dumps(now))
    return {
        name: (value, now.get(name, "gone"))
        for name, value in then.items()
        if name not in now or not keeps(value, now[name])
    }


def takes_every_call(then, now):
    """Positions, names and defaults stay, and each new parameter may be left out."""
    if not (isinstance(then, list) and isinstance(now, list)):
        return then == now

    def by_position(parameters):
        return [p for p in parameters if not p.startswith(("keyword ", "*"))]

    def kept(old):
        spellings = {old, old.removeprefix("keyword ")}
        return next((p for p in now if {p, p.partition("=")[0]} & spellings), None)

    olds = list(map(kept, then))
    return (
        None not in olds
        and list(map(kept, by_position(then))) == by_position(now)[: len(by_position(then))]
        and all("=" in p or p.startswith("*") for p in now if p not in olds)
    )


@pytest.mark.parametrize(
    ("changed", "compatible"),
    [
        (lambda a, b=1, new=0, *, c=2, **more: 0, True),
        (lambda a=0, b=1, c=2: 0, True),
        (lambda a, new=0, b=1, *, c=2: 0, False),
        (lambda a, *, b=1, c=2: 0, False),
        (lambda a, b=0, *, c=2: 0, False),
        (lambda a, b=1, *, c: 0, False),
        (lambda a, b=1, *, c=2, new: 0, False),
        (lambda renamed, b=1, *, c=2: 0, False),
    ],
)
def test_a_signature_that_breaks_a_call_is_noticed(changed, compatible):
    then, now = ({"f": today.parameters(f)} for f in (lambda a, b=1, *, c=2: 0, changed))
    assert (broken(then, now, takes_every_call) == {}) == compatible
    assert broken(then, {}, takes_every_call)


def test_the_names_and_their_signatures(released):
    assert broken(released["names"], today.names(), takes_every_call) == {}


def test_the_options_and_their_defaults(released):
    assert broken(released["options"], today.options()) == {}


def test_the_flags_of_every_command(released):
    then, now = released["flags"], today.flags()

    def keeps(old, new):  # a flag may gain a default, or cease to be required
        return new.partition(" =")[0] in (old, old.removesuffix(" required")) or new == old

    assert broken(then, now, keeps) == {}
    commands = {name.split()[0] for name in then}
    required = {name for name in now if "required" in now[name] and name.split()[0] in commands}
    assert required <= then.keys()


def test_the_counters(released, folder_of):
    assert broken(released["counters"], today.counters(folder_of("llama"))) == {}


def test_the_routes_and_the_metrics(released, folder_of, start):
    process = start(["-m", "tests.support.quick", *today.SERVE, folder_of("llama")])
    process.wait_for("listening on")
    assert broken(released["server"], today.server(process.output)) == {}


def test_the_configs_are_shipped_and_a_users_copy_means_the_same(released, tmp_path):
    for name, options in released["configs"].items():
        assert (ROOT / "configs" / name).is_file()
        (tmp_path / name).write_text(yaml.safe_dump(options))
        config = EngineConfig(**read_config_file(tmp_path / name))
        assert broken(options, config.model_dump(mode="json", exclude_unset=True)) == {}


@pytest.mark.parametrize("name", today.MODELS)
def test_a_module_has_exactly_the_weights_that_a_trainer_has_saved(released, folder_of, name):
    assert today.weights(folder_of(name)) == released["weights"][name]


def test_a_modules_weights_are_its_attributes(released, folder_of):
    model = jaxbatch.load_model(folder_of("qwen3"))
    for name, kind in released["weights"]["qwen3"].items():
        words = name.split(".")
        owner, words = (model.layers[1], words[2:]) if words[0] == "layers" else (model, words)
        weight = reduce(getattr, words, owner)[...]
        assert f"{weight.dtype}{list(weight.shape)}" == kind


@pytest.mark.parametrize("name", today.MODELS)
def test_a_batch_job_knows_the_rows_that_the_release_wrote(released, folder_of, name):
    assert today.row_id(folder_of(name)) == released["row_ids"][name]


@pytest.mark.parametrize("flag", today.PARSER_FLAGS)
def test_a_parsers_name_works_and_means_the_same_job(released, folder_of, flag):
    assert today.row_id(folder_of("llama"), flag) == released["row_ids"][flag]
