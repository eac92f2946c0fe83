"""A save leaves the old checkpoint or the new one, whatever goes wrong."""

import errno
import itertools
import os
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from unittest.mock import Mock

import jax
import numpy as np
import pytest

import jaxspec as js
from jaxspec.checkpoints import writing
from tests.models.tiny import random_heads, tiny_model


def same(one, other):
    leaves = zip(jax.tree.leaves(one), jax.tree.leaves(other), strict=True)
    return jax.tree.structure(one) == jax.tree.structure(other) and all(
        np.array_equal(*pair) for pair in leaves
    )


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(params=["model", "model with the same config", "heads"])
def case(request):
    """How to save and load, and two things to save whose tensors have the same shapes."""
    if request.param == "heads":
        old, new = random_heads(), random_heads(seed=1)
        return js.save_heads, lambda folder: js.load_heads(folder, tiny_model()), old, new
    changes = {"rope_theta": 500.0} if request.param == "model" else {}
    return js.save_model, js.load_model, tiny_model(), tiny_model(seed=1, **changes)


def before_each_step(patch, action):
    for call in (os.replace, os.fsync):

        def step(*arguments, call=call):
            action()
            return call(*arguments)

        patch.setattr(os, call.__name__, step)


@pytest.mark.parametrize("lasting", [False, True])
def test_an_error_leaves_the_old_checkpoint(case, tmp_path, monkeypatch, lasting):
    save, load, old, new = case
    outcomes = set()
    for failing in range(8):
        steps = itertools.count()

        def fail(steps=steps, failing=failing):
            step = next(steps)
            if step == failing or (lasting and step > failing):
                raise OSError(errno.EIO, "any text")

        save(old, tmp_path)
        before = contents(tmp_path)
        with monkeypatch.context() as patch:
            before_each_step(patch, fail)
            try:
                save(new, tmp_path)
                saved = True
            except OSError:
                saved = False
        assert same(load(tmp_path), new) if saved else contents(tmp_path) == before
        outcomes.add(saved)
    assert outcomes == {False, True}


@pytest.mark.parametrize("is_first", [False, True])
def test_a_killed_save_leaves_one_whole_and_the_next_clears_up(
    case, tmp_path, monkeypatch, is_first
):
    save, load, old, new = case
    folder, remains = tmp_path / "folder", []
    if not is_first:
        save(old, folder)
    with monkeypatch.context() as patch:
        before_each_step(
            patch, lambda: remains.append(shutil.copytree(folder, tmp_path / str(len(remains))))
        )
        save(new, folder)
    save(old, folder)
    assert len(remains) >= 4
    for killed in remains:
        if (killed / "config.json").exists():
            found = load(killed)
            assert same(found, old) or same(found, new)
        else:
            assert is_first
        save(old, killed)
        assert contents(killed) == contents(folder)


@pytest.mark.parametrize("fails", [False, True])
def test_a_save_deletes_nothing_that_it_did_not_write(case, tmp_path, monkeypatch, fails):
    save, load, old, new = case
    names = [f"{stem}-0000000000010000.safetensors" for stem in ("model", "heads")]
    theirs = [tmp_path / name for name in (*names, ".saving", ".partial-download/part")]
    for path in theirs:
        path.parent.mkdir(exist_ok=True)
        path.write_text("the user's")
    save(old, tmp_path)
    if fails:
        before_each_step(monkeypatch, Mock(side_effect=[None] * 4 + [OSError(errno.EIO, "")] * 9))
    with suppress(OSError):
        save(new, tmp_path)
    assert fails or same(load(tmp_path), new)
    assert [path.read_text() for path in theirs] == ["the user's"] * 4


def test_a_copy_of_earlier_heads_is_kept(tmp_path):
    js.save_heads(random_heads(), tmp_path)
    (path,) = tmp_path.glob("*.safetensors")
    earlier = path.read_bytes()
    js.save_heads(random_heads(seed=1), tmp_path)
    path.write_bytes(earlier)
    js.save_heads(random_heads(seed=2), tmp_path)
    assert path.read_bytes() == earlier
    assert len(contents(tmp_path)) == 3


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on the size of files")
def test_a_disk_that_takes_no_more_gives_one_line(case, tmp_path):
    import resource

    save, _, old, new = case
    save(old, tmp_path)
    before, limits = contents(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"^[^\n]*keeps what it held: File too large$") as raised:
            save(new, tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert raised.value.errno == errno.EFBIG
    assert contents(tmp_path) == before


def test_saves_at_once_take_turns(case, tmp_path, monkeypatch):
    def slowly(*arguments, save_file=writing.save_file):
        time.sleep(0.02)
        save_file(*arguments)

    save, load, old, new = case
    monkeypatch.setattr(writing, "save_file", slowly)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(save, [old, new] * 3, [tmp_path] * 6))
    found = load(tmp_path)
    assert same(found, old) or same(found, new)
    assert len(contents(tmp_path)) == 2
