import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from synthehr.errors import InputError
from synthehr.federate.outcome.secure_aggregation import (
    LARGEST,
    RESOLUTION,
    RequestRefused,
    SecureAggregationClient,
    fixed_point,
    mask,
    unmasked_sum,
)


def introduced(sites, threshold):
    maskers = {site: SecureAggregationClient(site, threshold) for site in sites}
    keys = {site: masker.public_keys() for site, masker in maskers.items()}
    letters = {site: masker.share_keys(keys) for site, masker in maskers.items()}
    inboxes = {site: {other: letters[other][site] for other in sites if other != site} for site in sites}
    return maskers, keys, inboxes


@settings(max_examples=8)
@given(st.integers(3, 6), st.sampled_from([1e-6, 1, 1e4, 1e9]), st.data())
def test_the_secure_sum_is_the_plain_sum_whoever_drops_out(count, scale, data):
    sites, threshold = data.draw(st.permutations([2**63 + 7 * n for n in range(count)])), count // 2 + 1
    sending = sites[: data.draw(st.integers(threshold, count))]
    answering = sending[-data.draw(st.integers(threshold, len(sending))) :]
    vectors = dict(zip(sending, np.random.default_rng(count).normal(0, scale, (len(sending), 50)), strict=True))
    maskers, keys, inboxes = introduced(sites, threshold)
    masked = {site: maskers[site].masked(inboxes[site], vector) for site, vector in vectors.items()}
    total = unmasked_sum(masked, [maskers[site].unmask(sending) for site in answering], keys, threshold)
    assert total == pytest.approx(sum(vectors.values()), rel=1e-13, abs=len(sending) * RESOLUTION / 2)


def test_a_masked_vector_is_noise_even_without_the_sites_own_mask():
    maskers, _, inboxes = introduced([2, 3, 4], 2)
    hidden = maskers[2].masked(inboxes[2], np.zeros(4000)) - mask(maskers[2]._seed, 4000)
    ones = np.unpackbits(hidden.view(np.uint8)).reshape(-1, 64).mean(0)
    assert np.abs(ones - 0.5).max() < 0.06


def test_masks_are_chacha20_and_use_every_byte_of_the_key():
    assert mask(bytes(32), 2).tobytes().hex() == "76b8e0ada0f13d90405d6ae55386bd28"  # RFC 8439, A.1, vector 1
    keys = [bytes(at) + b"\x01" + bytes(31 - at) for at in range(32)]
    assert len({mask(key, 1)[0] for key in keys}) == 32


@pytest.mark.parametrize("number", [LARGEST, -2 * LARGEST, np.nan, np.inf])
def test_a_number_out_of_range_is_an_error_and_never_clipped(number):
    with pytest.raises(InputError, match="diverged"):
        fixed_point(np.array([0, number]))


def test_a_site_unmasks_once_and_only_for_a_quorum():
    maskers, _, inboxes = introduced([2, 3, 4], 2)
    for site, masker in maskers.items():
        masker.masked(inboxes[site], np.ones(3))
    maskers[2].unmask([2, 3, 4])
    for site, counted in ((2, [2, 3]), (3, [3]), (3, [2, 3, 4]), (4, [4, 4, 99])):
        with pytest.raises(RequestRefused):
            maskers[site].unmask(counted)


def test_a_site_never_sends_a_vector_alone_or_twice():
    maskers, _, inboxes = introduced([2, 3, 4], 2)
    maskers[3].masked(inboxes[3], np.ones(3))
    for site, inbox in ((2, {}), (3, inboxes[3])):
        with pytest.raises(RequestRefused):
            maskers[site].masked(inbox, np.ones(3))
