import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from synthehr.errors import InputError
from synthehr.federate.outcome.protocol import RequestRefused
from synthehr.federate.outcome.secure_aggregation import (
    MAX_MAGNITUDE,
    RESOLUTION,
    SecureAggregationClient,
    expand_mask,
    to_fixed_point,
    unmask_sum,
)


def exchange_keys(sites, threshold):
    """Run the first two stages. Return the clients, their public keys, and the shares addressed to each."""
    clients = {site: SecureAggregationClient(site, threshold) for site in sites}
    keys = {site: client.public_keys() for site, client in clients.items()}
    shares = {site: client.share_keys(keys) for site, client in clients.items()}
    inboxes = {site: {other: shares[other][site] for other in sites if other != site} for site in sites}
    return clients, keys, inboxes


@settings(max_examples=8)
@given(st.integers(3, 6), st.sampled_from([1e-6, 1, 1e4, 1e9]), st.data())
def test_the_secure_sum_is_the_plain_sum_whoever_drops_out(count, scale, data):
    sites = data.draw(st.permutations([2**63 + 7 * n for n in range(count)]))
    threshold = count // 2 + 1
    sending = sites[: data.draw(st.integers(threshold, count))]
    answering = sending[-data.draw(st.integers(threshold, len(sending))) :]
    vectors = dict(zip(sending, np.random.default_rng(count).normal(0, scale, (len(sending), 50)), strict=True))
    clients, keys, inboxes = exchange_keys(sites, threshold)
    masked = {site: clients[site].mask_vector(inboxes[site], vector) for site, vector in vectors.items()}
    total = unmask_sum(masked, [clients[site].reveal_shares(sending) for site in answering], keys, threshold)
    assert total == pytest.approx(sum(vectors.values()), rel=1e-13, abs=len(sending) * RESOLUTION / 2)


def test_a_masked_vector_is_noise_even_without_the_sites_own_mask():
    clients, _, inboxes = exchange_keys([2, 3, 4], 2)
    hidden = clients[2].mask_vector(inboxes[2], np.zeros(4000)) - expand_mask(clients[2]._seed, 4000)
    ones = np.unpackbits(hidden.view(np.uint8)).reshape(-1, 64).mean(0)
    assert np.abs(ones - 0.5).max() < 0.06


def test_masks_are_chacha20_and_use_every_byte_of_the_key():
    assert expand_mask(bytes(32), 2).tobytes().hex() == "76b8e0ada0f13d90405d6ae55386bd28"  # RFC 8439, A.1, vector 1
    keys = [bytes(at) + b"\x01" + bytes(31 - at) for at in range(32)]
    assert len({expand_mask(key, 1)[0] for key in keys}) == 32


@pytest.mark.parametrize("number", [MAX_MAGNITUDE, -2 * MAX_MAGNITUDE, np.nan, np.inf])
def test_a_number_out_of_range_is_an_error_and_never_clipped(number):
    with pytest.raises(InputError, match="diverged"):
        to_fixed_point(np.array([0, number]))


def test_a_site_unmasks_once_and_only_for_a_quorum():
    clients, _, inboxes = exchange_keys([2, 3, 4], 2)
    for site, client in clients.items():
        client.mask_vector(inboxes[site], np.ones(3))
    clients[2].reveal_shares([2, 3, 4])
    for site, counted in ((2, [2, 3]), (3, [3]), (3, [2, 3, 4]), (4, [4, 4, 99])):
        with pytest.raises(RequestRefused):
            clients[site].reveal_shares(counted)


def test_a_site_never_sends_a_vector_alone_or_twice():
    clients, _, inboxes = exchange_keys([2, 3, 4], 2)
    clients[3].mask_vector(inboxes[3], np.ones(3))
    for site, inbox in ((2, {}), (3, inboxes[3])):
        with pytest.raises(RequestRefused):
            clients[site].mask_vector(inbox, np.ones(3))


@pytest.mark.parametrize(("altered", "copied_from"), [(2, 5), (3, 4)])
def test_a_site_refuses_a_list_of_keys_that_alters_its_own_or_repeats_one(altered, copied_from):
    clients = {site: SecureAggregationClient(site, 2) for site in (2, 3, 4, 5)}
    keys = {site: clients[site].public_keys() for site in (2, 3, 4)}
    keys[altered] = clients[copied_from].public_keys()
    with pytest.raises(RequestRefused, match="altered"):
        clients[2].share_keys(keys)


def test_a_site_refuses_its_own_shares_sent_back_as_anothers():
    clients, _, inboxes = exchange_keys([2, 3, 4], 2)
    with pytest.raises(RequestRefused, match="another site"):
        clients[2].mask_vector(inboxes[2] | {3: inboxes[3][2]}, np.ones(3))
