"""A stored run goes on to the same result, and only if nothing that decides it has changed.

`version_1` holds runs that release 0.2.0 left at step 100 of 120, and `version_2` one of the next
format. Never write them again.
"""

import functools
import json
import shutil
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxspec as js
from jaxspec.training import networks, trainer
from jaxspec.training.resuming import remove_run
from tests.models.tiny import tiny_model
from tests.training.circles import CONFIG, TARGET, TEXT, TRAINERS, trained

DEFAULT_RATE = replace(CONFIG, learning_rate=None)


@pytest.fixture
def updates(monkeypatch):
    """Gains each update's learning rate. The 110th update is interrupted."""
    rates, update = [], trainer._update

    def counted(*arguments):
        rates.append(float(arguments[-1]))
        if len(rates) == 110:
            raise KeyboardInterrupt
        return update(*arguments)

    monkeypatch.setattr(trainer, "_update", counted)
    return rates


def stored(name, tmp_path):
    return shutil.copytree(Path(__file__).parent / name, tmp_path / "run")


@pytest.mark.parametrize("kind", ["block", "recurrent"])
def test_a_run_on_a_file_goes_on_after_an_interruption_to_the_same_weights(kind, tmp_path, request):
    wanted, updates = trained(kind)[0], request.getfixturevalue("updates")
    TEXT.astype(np.uint16).tofile(tmp_path / "ids")
    on_disk = np.memmap(tmp_path / "ids", np.uint16, "r")
    train = functools.partial(TRAINERS[kind], TARGET, config=CONFIG, checkpoint=tmp_path / "run")
    with pytest.raises(KeyboardInterrupt):
        train(on_disk)
    jax.tree.map(np.testing.assert_array_equal, train(TEXT.tolist())[0], wanted)
    assert len(updates) == 110 + 20
    next((tmp_path / "run").glob("*.safetensors")).write_bytes(b"")
    with pytest.raises(ValueError, match="missing or damaged"):
        train(TEXT)


@pytest.mark.parametrize("version", ["version_1", "version_2"])
def test_a_run_that_a_release_left_unfinished_goes_on(version, tmp_path, updates):
    train = functools.partial(TRAINERS["block"], checkpoint=stored(f"{version}/block", tmp_path))
    for call in ((TEXT, replace(CONFIG, seed=1)), (TEXT[:-16], CONFIG), (TEXT, DEFAULT_RATE)):
        with pytest.raises(ValueError, match="a run with another target, text or settings"):
            train(TARGET, *call)
    _, report = train(TARGET, TEXT, CONFIG)
    assert len(updates) == 20
    assert report.sampled_acceptance.min() > 0.95


@pytest.mark.parametrize("widest", [192, 4])
def test_a_run_keeps_the_default_rate_that_it_recorded(widest, tmp_path, updates, monkeypatch):
    """At 4, today's default for this width of 8 is half of the 0.003 that the run began with."""
    monkeypatch.setattr(networks, "_WIDEST_AT_THE_USUAL_RATE", widest)
    folder = stored("version_1/eagle", tmp_path)
    TRAINERS["eagle"](TARGET, TEXT, DEFAULT_RATE, checkpoint=folder)
    assert (len(updates), updates[-1]) == (20, pytest.approx(0.02 * 0.003))
    assert json.loads((folder / "config.json").read_text())["learning_rate"] == 0.003


SWAPPED = TEXT[[1, 0, *range(2, len(TEXT))]]
NUDGED = replace(TARGET, table=TARGET.table.at[3, 2, 5].add(1e-6))


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"tokens": SWAPPED}, "text"),
        ({"target": NUDGED}, "target_weights"),
        ({"held_out": TEXT[-64:]}, "train_passages"),
        ({"config": replace(CONFIG, steps=121)}, "steps"),
        ({"mask_token": 2}, "mask_token"),
        ({"markov_rank": 2}, "weight_shapes"),
        ({"target_layers": [-1, 0]}, "target_layers"),
    ],
)
def test_a_change_is_refused_by_name(changes, name, tmp_path):
    folder = stored("version_2/block", tmp_path)
    call = {"target": TARGET, "tokens": TEXT, "config": CONFIG, "checkpoint": folder}
    with pytest.raises(ValueError, match=rf"it differs in {name}\)"):
        TRAINERS["block"](**call | changes)


def test_a_run_is_checked_only_on_what_it_recorded_and_a_later_format_is_refused(tmp_path, updates):
    folder = stored("version_2/block", tmp_path)
    config = json.loads((folder / "config.json").read_text())
    del config["inputs"]["layers"]["layer_scale"], config["inputs"]["batch_size"]
    (folder / "config.json").write_text(json.dumps(config | {"format_version": 3}))
    with pytest.raises(ValueError, match="format_version is 3"):
        TRAINERS["block"](TARGET, TEXT, CONFIG, checkpoint=folder)
    (folder / "config.json").write_text(json.dumps(config))
    TRAINERS["block"](TARGET, TEXT, CONFIG, checkpoint=folder)
    assert len(updates) == 20


def test_removing_a_run_leaves_other_files(tmp_path):
    folder = stored("version_1/block", tmp_path)
    remove_run(folder)
    assert not folder.exists()
    (stored("version_1/block", tmp_path) / "notes.txt").touch()
    remove_run(folder)
    assert [path.name for path in folder.iterdir()] == ["notes.txt"]


def closure(scale):
    return js.FunctionModel(lambda tokens: scale * jax.nn.one_hot(tokens, 16), 16)


def test_changes_outside_the_targets_leaves_and_in_a_given_draft_are_noticed(tmp_path):
    model, config = tiny_model(num_layers=1), replace(CONFIG, steps=1)

    def train(folder, target, draft=model):
        js.train_draft(target, TEXT, config, draft=draft, checkpoint=tmp_path / folder)

    train("function", closure(2.0))
    with pytest.raises(ValueError, match=r"it differs in target_outputs\)"):
        train("function", closure(2.1))
    train("model", model)
    with pytest.raises(ValueError, match=r"it differs in target_config\)"):
        train("model", model.with_window(4))
    with pytest.raises(ValueError, match=r"it differs in draft_weights\)"):
        train("model", model, jax.tree.map(jnp.negative, model))
