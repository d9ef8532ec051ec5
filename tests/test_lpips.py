import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import flickerlab
import footage
from flickerlab.networks.lpips import CELL_PIXELS, Lpips, compute_context_box
from flickerlab.ops.box import Box


@pytest.fixture(scope="module", params=[True, False], ids=["winograd", "torch"])
def network(request):
    return Lpips.load(torch.device("cpu"), winograd=request.param)


@pytest.mark.parametrize("size", [(32, 32), (67, 49), (301, 223)])
def test_matches_lpips_package_on_real_frames(data, lpips_package, size):
    reference = footage.load_excerpt("blackswan", frame_count=2, crop=size)
    output = footage.add_noise(footage.blur_clip(reference, 0.8))
    expected, layers = lpips_package(footage.to_tensor(output), footage.to_tensor(reference), retPerLayer=True)
    measured = flickerlab.measure(output, reference, metrics="lpips@vgg", exhaustive=True).metrics["lpips@vgg"]
    assert measured.value == pytest.approx(expected.mean().item(), abs=1e-5)
    assert list(measured.layers.values()) == pytest.approx([layer.mean().item() for layer in layers], abs=1e-5)


@settings(max_examples=8, deadline=None, derandomize=True, database=None)
@given(width=st.integers(32, 90), height=st.integers(32, 90), side=st.integers(8, 40))
def test_matches_lpips_package_for_any_tile_size(network, lpips_package, width, height, side):
    first, second = torch.rand(2, 3, height, width, generator=torch.Generator().manual_seed(side))
    network.backbone.tile_sides = (side,) * 5
    score = sum(layer.mean().item() for layer in network.compute_maps(first, second))
    assert score == pytest.approx(lpips_package(first[None], second[None]).item(), abs=1e-5)


@pytest.mark.parametrize(
    "window",
    [Box(0, 0, 64, 32), Box(8 * CELL_PIXELS, CELL_PIXELS, 48, 32), Box(15 * CELL_PIXELS, 2 * CELL_PIXELS, 61, 23)],
)
def test_window_maps_depend_only_on_context_box(network, window):
    network.backbone.tile_sides = (64,) * 5
    first, second = footage.to_tensor(footage.make_scene(2, (301, 55)))
    context = compute_context_box(window, Box(0, 0, 301, 55))
    window_maps = network.compute_maps(first[:, *context.slices], second[:, *context.slices], window.to_local(context))
    assert context.width < 301
    for block, (window_map, full_map) in enumerate(zip(window_maps, network.compute_maps(first, second), strict=True)):
        expected = full_map[window.y >> block : window.bottom >> block, window.x >> block : window.right >> block]
        np.testing.assert_allclose(window_map, expected, atol=1e-5)
