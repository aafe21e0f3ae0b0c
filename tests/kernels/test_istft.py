import math

import pytest
import torch

from antiphon.kernels.istft import SILENT, fourier_basis, inverse_stft, stream_inverse_stft


def test_the_basis_is_a_windowed_fourier_transform():
    samples = torch.randn(64)
    spectrum = torch.stft(samples, 16, 4, window=torch.hann_window(16), center=False, return_complex=True)
    torch.testing.assert_close(
        fourier_basis(16) @ samples.unfold(0, 16, 4).T, torch.cat((spectrum.real, spectrum.imag))
    )


@pytest.mark.parametrize("limit", [0.3, 99.0])
@pytest.mark.parametrize(("size", "hop"), [(16, 4), (16, 8), (8, 1)])
def test_each_row_equals_torchs_inverse_of_its_own_frames(size, hop, limit):
    lengths = [40, 2, 17, 0]
    x = torch.randn(4, 40, size + 2)
    x[0, 9, 1] = 7  # a magnitude above the cap
    x[torch.arange(40) >= torch.tensor(lengths)[:, None]] = torch.nan
    expected = torch.zeros(4, 39 * hop)
    for row, length in enumerate(lengths[:-1]):
        levels, angles = x[row, :length].T.chunk(2)
        spectrum = torch.polar(levels.exp().clamp_max(100), angles.sin())
        expected[row, : (length - 1) * hop] = torch.istft(spectrum, size, hop, window=torch.hann_window(size))
    ours = inverse_stft(x, fourier_basis(size), torch.tensor(lengths), hop, limit)
    torch.testing.assert_close(ours, expected.clamp(-limit, limit))


@pytest.mark.parametrize(("values", "size", "hop"), [(16, 16, 4), (18, 16, 16), (14, 12, 3)])
def test_shapes_that_do_not_fit_are_refused(values, size, hop):
    with pytest.raises(ValueError, match="frames must hold"):
        inverse_stft(torch.zeros(1, 5, values), fourier_basis(size), torch.tensor([5]), hop, 1.0)


@pytest.mark.parametrize(("size", "hop"), [(16, 4), (16, 8), (8, 2)])
def test_a_stream_in_pieces_equals_an_overlap_add_of_clipped_frames(size, hop):
    x = torch.randn(2, 30, size + 2)
    x[0, 9, 1], x[1, 4, 0] = 200, -200
    levels, phases = x.double().chunk(2, 2)
    window = torch.hann_window(size, dtype=torch.float64)
    frames = torch.fft.irfft(torch.polar(100 * (levels - math.log(100)).sigmoid(), phases)).clamp(-window, window)
    expected = torch.zeros(2, 31 * hop + size, dtype=torch.float64)
    for index, frame in enumerate(frames.unbind(1)):
        expected[:, hop // 2 + index * hop :][:, :size] += frame * window
    envelope = window.square().view(-1, hop).sum(0).roll(hop // 2).repeat(30)

    state, slots = torch.full((3, size // hop, size + 2), SILENT), torch.tensor([2, 1])
    ours = [stream_inverse_stft(part, fourier_basis(size), state, slots, hop) for part in x.split([1, 2, 20, 7], 1)]
    torch.testing.assert_close(torch.cat(ours, 1), (expected[:, : 30 * hop] / envelope).float())
    with pytest.raises(ValueError, match="the state must hold"):
        stream_inverse_stft(x, fourier_basis(size), state[:, 1:], slots, hop)
