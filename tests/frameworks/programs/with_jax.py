"""XLA's kernels and one of Pallas, on a GPU."""

import cases
import jax
import jax.numpy as jnp
from jax.experimental import pallas
from jax.experimental.pallas import triton


def add_one(x, out):
    out[...] = x[...] + 1


def launch(n):
    blocks = pallas.BlockSpec((256,), lambda i: (i,))
    return pallas.pallas_call(  # => overhang out-of-bounds
        add_one,
        jax.ShapeDtypeStruct((1024,), jnp.float32),
        grid=(4,),
        in_specs=[blocks],
        out_specs=blocks,
        compiler_params=triton.CompilerParams(),
    )(jnp.ones(n)).block_until_ready()


def model():
    def loss(w, x):
        for _ in range(3):
            x = jax.nn.softmax(x * w).cumsum(1)
        return x[:, -1].sum()

    step = jax.jit(jax.value_and_grad(loss))
    for _ in range(3):
        value, gradient = step(jnp.ones(64), jnp.ones((100, 64)))
    assert abs(value - 100) < 0.1 and abs(gradient).max() < 0.1


def in_bounds():
    assert launch(1024).sum() == 2048


def overhang():
    launch(1000)


cases.run(model, in_bounds, overhang)
