import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import yolojax as yj

CONFIG = yj.AippConfig(
    **{"aipp_mode": "static", "input_format": "YUV420SP_U8", "src_image_size_h": 4, "src_image_size_w": 6},
    **{"mean_chn": [100, 110, 120], "min_chn": [0.3, 1.7, -2], "var_reci_chn": [0.017, 0.004, 0.02]},
).with_colour("bt601_limited")
FRAME = np.random.default_rng(0).integers(1, 255, (6, 6, 1)).astype(np.float32)
WEIGHTS = np.random.default_rng(1).normal(size=(3, 4, 6))


def unrounded(frame, matrix, input_bias, mean_chn, min_chn, var_reci_chn):
    chroma = frame[4:, :, 0].reshape(2, 3, 2).repeat(2, 0).repeat(2, 1)
    rgb = np.clip((np.dstack([frame[:4], chroma]) - input_bias) @ matrix.T / 256, 0, 255)
    return (((rgb - mean_chn - min_chn) * var_reci_chn).transpose(2, 0, 1) * WEIGHTS).sum()


@pytest.mark.parametrize("name", ["frame", "matrix", "input_bias", "mean_chn", "min_chn", "var_reci_chn"])
def test_the_gradient_is_the_unrounded_formulas(backend, name):
    of_frame, of_config = jax.grad(
        lambda *args: (yj.aipp(*args, jnp.float32, backend=backend) * WEIGHTS).sum(), (0, 1)
    )(FRAME, CONFIG)
    leaves = {leaf: getattr(CONFIG, leaf).astype(float) for leaf in CONFIG.leaves if leaf != "output_bias"}
    values = {"frame": FRAME.astype(float), **leaves}
    expected = np.zeros(values[name].shape)
    for index in np.ndindex(expected.shape):
        step = np.zeros(expected.shape)
        step[index] = 1e-5
        after, before = (unrounded(**values | {name: values[name] + sign * step}) for sign in (1, -1))
        expected[index] = (after - before) / 2e-5
    gradient = of_frame if name == "frame" else getattr(of_config, name)
    np.testing.assert_allclose(gradient, expected, rtol=1e-4, atol=1e-6)


def test_float_pixels_round_to_bytes_and_only_those_beyond_them_have_no_gradient(backend):
    pixels = np.float32([-3, 0, 17.4, 17.6, 255, 260]).reshape(1, 2, 3)
    config = yj.AippConfig.rgb((1, 2))
    features, pull_back = jax.vjp(
        lambda pixels: yj.aipp(pixels, config, jnp.float32, "NHWC", backend=backend), pixels
    )
    as_bytes = np.uint8([0, 0, 17, 18, 255, 255]).reshape(1, 2, 3)
    np.testing.assert_array_equal(features, yj.aipp(as_bytes, config, layout="NHWC", backend=backend))
    # Small enough to vanish in float16.
    (gradient,) = pull_back(np.full_like(pixels, 255e-12))
    np.testing.assert_allclose(gradient.ravel(), np.array([0, 1, 1, 1, 1, 0]) * 1e-12, rtol=1e-6)


def test_a_matrix_can_be_learned_and_the_file_gives_the_same_bits(backend, tmp_path):
    frames = np.random.default_rng(2).integers(90, 170, (64, 6, 6, 1), np.uint8)
    wanted = yj.aipp(frames, CONFIG.with_colour("bt709_limited"), jnp.float32, backend=backend)
    optimiser = optax.adam(optax.cosine_decay_schedule(3.0, 200))

    @jax.jit
    def step(matrix, state):
        def error(matrix):
            return jnp.mean(
                (yj.aipp(frames, CONFIG.replace(matrix=matrix), jnp.float32, backend=backend) - wanted) ** 2
            )

        updates, state = optimiser.update(jax.grad(error)(matrix), state)
        return matrix + updates, state

    matrix, state = CONFIG.matrix, optimiser.init(CONFIG.matrix)
    for _ in range(200):
        matrix, state = step(matrix, state)
    learned = CONFIG.replace(matrix=matrix, mean_chn=jnp.array([-0.7, 110.4, 300]))
    learned.to_file(tmp_path / "aipp.cfg")
    written = yj.AippConfig.from_file(tmp_path / "aipp.cfg")
    np.testing.assert_allclose(written.matrix, [[298, 0, 459], [298, -55, -136], [298, 541, 0]], atol=1)
    assert written.mean_chn.tolist() == [0, 110, 255]
    np.testing.assert_array_equal(
        yj.aipp(frames, written, backend=backend), yj.aipp(frames, learned, backend=backend)
    )
