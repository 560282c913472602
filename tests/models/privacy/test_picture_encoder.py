import numpy as np

from dsource.models.privacy.picture_encoder import PictureEncoder


def test_a_picture_gets_a_unit_row_of_its_own_whatever_its_scale_and_its_batch():
    encoder, pictures = PictureEncoder(16, 3), np.random.default_rng(0).integers(0, 256, (3, 20, 18, 3), "uint8")
    rows = encoder(pictures)
    assert rows.shape == (3, encoder.width)
    np.testing.assert_allclose(np.linalg.norm(rows, axis=1), 1, rtol=1e-4)
    np.testing.assert_allclose(encoder(pictures[2:] / 255), rows[2:], atol=1e-3)
    assert rows[0] @ rows[1] < 0.9
