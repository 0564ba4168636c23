import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from records._binary_masks import tangled_masks
from scipy import ndimage

from mylib import ops

both_connectivities = pytest.mark.parametrize("connectivity", [4, 8])


def check_against_scipy(masks, connectivity):
    structure = ndimage.generate_binary_structure(2, connectivity // 4)
    for mask, labels, areas in zip(masks.numpy(), *ops.connected_components(masks, connectivity), strict=True):
        expected, _ = ndimage.label(mask, structure)
        np.testing.assert_array_equal(labels, expected)
        np.testing.assert_array_equal(areas, np.bincount(expected.ravel())[expected] * mask)


def test_a_corner_joins_pixels_only_with_connectivity_8():
    masks = torch.tensor([[[0, 0, 1, 1], [1, 0, 0, 1], [0, 1, 0, 0]]])
    labels, areas = ops.connected_components(masks)
    assert labels.tolist() == [[[0, 0, 1, 1], [2, 0, 0, 1], [0, 2, 0, 0]]]
    assert areas.tolist() == [[[0, 0, 3, 3], [2, 0, 0, 3], [0, 2, 0, 0]]]
    assert ops.connected_components(masks, 4)[0].tolist() == [[[0, 0, 1, 1], [2, 0, 0, 1], [0, 3, 0, 0]]]


@given(
    st.integers(0, 10**6),
    st.integers(1, 30),
    st.sampled_from([1, 2, 15, 63, 64, 65, 128, 150]),
    st.sampled_from([0.02, 0.3, 0.45, 0.6, 0.98, 1]),
    st.sampled_from([4, 8]),
)
def test_noise_is_labelled_as_scipy_does(seed, height, width, density, connectivity):
    masks = torch.rand(3, height, width, generator=torch.Generator().manual_seed(seed)) < density
    check_against_scipy(masks, connectivity)


@both_connectivities
def test_shapes_that_join_late_or_never(connectivity):
    check_against_scipy(tangled_masks(129, 192), connectivity)


@both_connectivities
@pytest.mark.parametrize("size", [(50, 9000), (3000, 130), (300_000, 1)])
def test_components_that_cross_between_bands(connectivity, size):
    density = torch.tensor([0.1, 0.45, 0.62, 1]).view(-1, 1, 1)
    check_against_scipy(torch.rand(4, *size) < density, connectivity)


@both_connectivities
def test_a_mask_of_several_bands_has_opencvs_areas(connectivity):
    masks = torch.nn.functional.avg_pool2d(torch.randn(2, 907, 713), 7, 1) > 0
    check_against_scipy(masks, connectivity)
    _, labels, stats, _ = cv2.connectedComponentsWithStats(masks[0].byte().numpy(), connectivity=connectivity)
    expected = stats[labels, cv2.CC_STAT_AREA] * masks[0].numpy()
    np.testing.assert_array_equal(ops.connected_components(masks, connectivity)[1][0], expected)
