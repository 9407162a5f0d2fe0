import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxev._model import batching
from jaxev._model.program import Program

ROWS = np.linspace(0, 1, 20_000)


def heavy(x):
    values = jnp.sort(jnp.sin(x * ROWS))  # which cannot be fused away
    for _ in range(10):
        values = jnp.tanh(values) + 0.1
    return values[::7].sum()


@pytest.mark.parametrize(("memory", "whole"), [(2**25, False), (2**28, True)])
def test_a_batch_is_as_wide_as_the_programs_real_needs_allow(monkeypatch, memory, whole):
    monkeypatch.setattr(batching, "device_memory", lambda: memory)
    program, x = Program.trace(heavy, np.zeros(())), np.linspace(0, 1, 128)
    assert len(x) * program.code.bytes_per_call > batching.room()
    compiled = jax.jit(jax.vmap(lambda x: program(x))).lower(x).compile()
    needs = compiled.memory_analysis().temp_size_in_bytes
    assert needs <= batching.room()
    assert (needs >= len(x) * ROWS.nbytes) == whole
    np.testing.assert_allclose(compiled(x)[-1], heavy(1.0))
