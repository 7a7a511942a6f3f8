import jax
import numpy as np
import pytest
from flax import nnx
from jax import lax

import yolojax as yj
from tests.helpers import assert_close
from yolojax.models.convolution import convolve, max_pool

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(2, 9, 8, 4)).astype(np.float32)


def value_and_gradients(function, *args):
    def run(*args):
        result, pull_back = jax.vjp(function, *args)
        return result, pull_back(jax.numpy.cos(result))

    return jax.jit(run)(*args)


@pytest.mark.parametrize(
    ("size", "stride", "padding", "groups"),
    [
        (3, 1, 1, 4),
        (3, 2, 1, 4),
        (5, 1, 2, 4),
        (3, 2, 0, 4),
        (2, 3, 1, 4),
        (1, 1, 0, 1),
        (3, 2, 1, 1),
        (3, 1, 1, 2),
    ],
)
def test_the_cpus_convolutions_are_xlas(size, stride, padding, groups):
    def plain(x, kernel):
        layout = ("NHWC", "HWIO", "NHWC")
        return lax.conv_general_dilated(
            x, kernel, [stride] * 2, [(padding, padding)] * 2, None, None, layout, groups
        )

    kernel = RANDOM.normal(size=(size, size, 4 // groups, 4)).astype(np.float32)
    ours = value_and_gradients(lambda *args: convolve(*args, stride, padding, groups), X, kernel)
    assert_close(ours, value_and_gradients(plain, X, kernel))
    assert_close(
        jax.jit(convolve, static_argnums=(2, 3, 4))(
            *map(jax.numpy.asarray, (X[:1], kernel)), stride, padding, groups
        ),
        ours[0][:1],
    )


@pytest.mark.parametrize(("size", "stride", "padding"), [(2, 2, (0, 1)), (2, 1, (0, 1)), (5, 1, (2, 2))])
def test_the_cpus_pooling_is_flaxs(size, stride, padding):
    ours = value_and_gradients(lambda x: max_pool(x, size, stride, padding), X)
    assert_close(
        ours, value_and_gradients(lambda x: nnx.max_pool(x, (size,) * 2, (stride,) * 2, [padding] * 2), X)
    )


def test_a_block_trains_and_infers_as_flaxs_layers_do():
    block = yj.ConvBlock(4, 6, rngs=nnx.Rngs(0))
    conv = nnx.Conv(4, 6, (3, 3), use_bias=False, rngs=nnx.Rngs(0))
    conv.kernel[...] = block.kernel[...]
    theirs = nnx.Sequential(
        conv, nnx.BatchNorm(6, momentum=0.9, rngs=nnx.Rngs(0)), lambda x: nnx.leaky_relu(x, 0.1)
    )

    @nnx.jit
    def run(layer):
        return nnx.value_and_grad(lambda layer, x: (layer(x) ** 3).mean(), argnums=1)(layer, X + 1)

    for use_running_average in (False, True):
        views = (nnx.view(each, use_running_average=use_running_average) for each in (block, theirs))
        assert_close(*map(run, views), atol=1e-5)
    assert np.abs(block.mean[...]).max() > 0.01
