"""A model and a scheduler on two processes of two devices each, which talk over loopback."""

import dataclasses
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.experimental.multihost_utils import process_allgather

import jaxspec as js
from tests.models.tiny import tiny_model

PROMPTS = [[1, 2, 3], [4, 5], [1, 2, 3, 4]]
KEY, PARAMS = np.zeros(2, np.uint32), js.SamplingParams(top_p=0.9)
OLD, NEW = ({"seed": seed, "num_layers": 1, "vocab_size": 200} for seed in (0, 1))


def generate(model):
    return js.generate(KEY, model, PROMPTS, PARAMS, max_new_tokens=6).tokens


def schedule(old, new):
    """Every call of a scheduler. Returns what each showed, and then the order of completions."""
    sizes = {"batch_size": 8, "page_size": 2, "capacity": 16, "num_samples": 2}
    pool = js.Scheduler(KEY, old, PARAMS, max_new_tokens=4, logprobs=True, **sizes)
    for prompt in PROMPTS:
        pool.add(prompt)
    done = pool.step()
    seen = [[each.tokens for each in pool.peek(index)] for index in range(3)]
    seen += [pool.cancel(2), pool.stats.running]
    pool.set_model(new)
    done += pool
    pool.add([7], after=max(done, key=lambda each: (each.index, each.sample)))
    done += pool
    order = [[each.index, each.sample] for each in done]
    done.sort(key=lambda each: (each.index, each.sample))
    seen += [[each.tokens, each.versions, each.turn] for each in done]
    logprobs = js.Generation.stack(done).logprobs
    return seen, np.asarray(logprobs).tolist(), [order, dataclasses.asdict(pool.stats)]


def serve(address, index, folder):
    jax.distributed.initialize(
        address, 2, index, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    by_process, results = np.reshape(jax.devices(), (2, 2)), {}
    for name, devices in {"a replica each": by_process, "one model": by_process.T[:1]}.items():
        mesh = jax.sharding.Mesh(devices, ("data", "model"))
        model = js.load_model(folder / "old", mesh=mesh)
        assert model.embedding[...].addressable_data(0).shape == (100, 16)
        results[name] = schedule(model, js.load_model(folder / "new", mesh=mesh, data_axis="data"))
    results["tokens"] = process_allgather(generate(model), tiled=True).tolist()
    (folder / f"{index}.json").write_text(json.dumps(results))
    jax.distributed.shutdown()


@pytest.mark.sharding
def test_two_processes_generate_and_schedule_what_one_does(tmp_path):
    old, new = tiny_model(**OLD), tiny_model(**NEW)
    js.save_model(old, tmp_path / "old")
    js.save_model(new, tmp_path / "new")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    direct = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    workers = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.sharding.test_processes", address, str(index), tmp_path],
            cwd=Path(__file__).parents[2],
            env=direct | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"},
        )
        for index in range(2)
    ]
    try:
        assert [worker.wait(timeout=300) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    results, others = (json.loads((tmp_path / f"{index}.json").read_text()) for index in range(2))
    assert results == others
    assert results.pop("tokens") == generate(old).tolist()
    seen, logprobs, _ = schedule(old, new)
    for own in results.values():
        assert own[0] == seen
        np.testing.assert_allclose(own[1], logprobs, atol=1e-4)


if __name__ == "__main__":
    serve(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))
