import io
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import PIL.Image
import pytest
from matplotlib.figure import Figure

from jaxlog_tracking import Histogram, Image, JaxLogError, Text


def test_histogram_from_values_matches_numpy():
    values = np.random.default_rng(0).normal(size=(50, 20))
    counts, edges = np.histogram(values, bins=64)
    histogram = Histogram.from_values(values)
    np.testing.assert_array_equal(histogram.counts, counts)
    np.testing.assert_allclose(histogram.edges, edges, atol=1e-14)


@pytest.mark.parametrize(
    ("values", "count", "nonfinite"),
    [
        ([], 0, 0),
        ([np.nan, np.inf, -np.inf], 0, 3),
        ([7, 7, np.nan], 2, 1),
        ([-1.7e308, 1.7e308], 2, 0),
        ([1.0, np.nextafter(1, 2)], 2, 0),
        ([0, 5e-324], 2, 0),
        ([True, False], 2, 0),
        (jnp.arange(5, dtype=jnp.bfloat16), 5, 0),
    ],
)
def test_histogram_of_awkward_values_keeps_count_and_extremes(values, count, nonfinite):
    histogram = Histogram.from_values(values)
    assert (histogram.counts.sum(), histogram.nonfinite) == (count, nonfinite)
    finite = [x for x in np.asarray(values, float) if np.isfinite(x)] or [0]
    assert (histogram.edges[0], histogram.edges[-1]) == (min(finite), max(finite))


def test_histogram_is_a_value_and_copies_its_arrays():
    counts = np.array([1.0, 2.0])
    histogram = Histogram([0, 1, 2], counts)
    counts[0] = 9
    assert histogram == Histogram(jnp.arange(3), [1, 2]) == pickle.loads(pickle.dumps(histogram))
    assert histogram not in (Histogram([0, 1, 3], [1, 2]), Histogram([0, 1, 2], [1, 2], 1), "other")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1, 2, 3],), "from_values"),
        (np.histogram([1, 2]), "other order"),
        (([1, 0], [1]), "ascending"),
        (([0, np.inf], [1]), "finite"),
        (([0, 1], [-1]), "not negative"),
        (([0, 1], ["a"]), "real numbers"),
    ],
)
def test_bad_histogram(arguments, message):
    with pytest.raises(JaxLogError, match=message):
        Histogram(*arguments)


@pytest.mark.parametrize("shape", [(5, 7), (5, 7, 1), (5, 7, 3), (5, 7, 4), (4, 4, 3), (1, 5, 7)])
@pytest.mark.parametrize(
    "convert", [np.asarray, jnp.asarray, lambda x: x / 255, lambda x: jnp.asarray(x) / 255]
)
def test_image_keeps_every_pixel_in_its_png(shape, convert):
    pixels = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    decoded = np.asarray(PIL.Image.open(io.BytesIO(Image(convert(pixels)).png)))
    np.testing.assert_array_equal(decoded, pixels.squeeze())


def test_image_copies_its_array():
    pixels = np.zeros((2, 2), np.uint8)
    image = Image(pixels)
    pixels += 1
    assert image == Image(jnp.zeros((2, 2), jnp.bfloat16)) == Image(np.zeros((2, 2), bool)) != Image(pixels)


@pytest.mark.parametrize("shape", [(5, 2, 6), (5, 2, 6, 1), (5, 2, 6, 3)])
def test_batch_becomes_a_grid_in_reading_order(shape):
    batch = np.moveaxis(np.broadcast_to(np.arange(1, 6, dtype=np.uint8), (*shape[1:], 5)), -1, 0)
    np.testing.assert_array_equal(
        Image(batch).pixels[..., 0], np.kron([[1, 2, 3], [4, 5, 0]], np.ones((2, 6)))
    )


def test_figure_and_palette_picture():
    pixels = Image(Figure(figsize=(2, 1), dpi=50, facecolor="red")).pixels
    assert (pixels.shape, list(pixels[0, 0])) == ((50, 100, 4), [255, 0, 0, 255])
    assert list(Image(PIL.Image.new("RGB", (2, 2), "blue").convert("P")).pixels[0, 0]) == [0, 0, 255, 255]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (np.zeros((3, 8, 8)), r"\(3, 8, 8\) is ambiguous.*transpose"),
        (np.zeros((8, 8, 2)), r"\(8, 8, 2\) is ambiguous.*two channels"),
        (np.zeros((2, 3, 8, 8)), r"shape \(2, 3, 8, 8\)"),
        (np.zeros(8), r"shape \(8,\)"),
        (np.zeros((0, 8)), r"shape \(0, 8\)"),
        (np.array([[0, 255.0]]), "from 0 to 255"),
        (np.array([[-1, 1.0]]), "from -1 to 1"),
        (np.array([[0, np.nan]]), "nan"),
        (np.array([[0, 1]], np.int32), "int32.*uint8"),
        (np.zeros((2, 2), complex), "complex"),
        ("cat.png", "str"),
    ],
)
def test_ambiguous_image_is_refused_by_name(data, message):
    with pytest.raises(JaxLogError, match=message):
        Image(data)


def test_image_under_a_trace_and_text_of_a_number():
    with pytest.raises(JaxLogError, match="outside jit"):
        jax.jit(lambda x: Image(x))(jnp.zeros((2, 2)))
    with pytest.raises(JaxLogError, match=r"Text\(str\(x\)\)"):
        Text(3)
