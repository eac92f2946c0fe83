"""A vocabulary and a model split between two processes, which talk over loopback."""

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

PROMPTS = [[1, 2, 3], [4, 5]]


def generate(model):
    params = js.SamplingParams(top_p=0.9)
    return js.generate(jax.random.key(0), model, PROMPTS, params, max_new_tokens=6)


def serve(address, index, folder):
    jax.distributed.initialize(
        address, 2, index, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    mesh = jax.make_mesh((2,), ("model",), axis_types=(jax.sharding.AxisType.Auto,))
    model = js.load_model(folder, mesh=mesh)
    assert [shard.data.shape for shard in model.embedding[...].addressable_shards] == [(100, 16)]
    np.save(folder / f"{index}.npy", process_allgather(generate(model).tokens, tiled=True))
    jax.distributed.shutdown()


@pytest.mark.sharding
def test_two_processes_generate_what_one_does(tmp_path):
    model = tiny_model(num_layers=1, vocab_size=200)
    js.save_model(model, tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    direct = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    workers = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.sharding.test_processes", address, str(index), tmp_path],
            cwd=Path(__file__).parents[2],
            env=direct | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"},
        )
        for index in range(2)
    ]
    try:
        assert [worker.wait(timeout=300) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    for index in range(2):
        np.testing.assert_array_equal(np.load(tmp_path / f"{index}.npy"), generate(model).tokens)


if __name__ == "__main__":
    serve(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))
