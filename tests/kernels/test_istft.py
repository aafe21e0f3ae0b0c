import pytest
import torch

from antiphon.kernels.istft import fourier_basis, inverse_stft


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
