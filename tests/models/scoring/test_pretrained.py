import numpy as np
import pytest

from dsource.models.scoring import pretrained


def test_dinov2_gives_what_its_makers_code_gives(tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 12, "num_hidden_layers": 2, "num_attention_heads": 3, "image_size": 112, "patch_size": 14}
    reference = transformers.Dinov2Model(transformers.Dinov2Config(**sizes, initializer_range=0.3)).eval()
    reference.save_pretrained(tmp_path)
    pictures = np.random.default_rng(0).random((3, 112, 112, 3), "float32")
    scaled = (pictures - pretrained._MEAN) / pretrained._DEVIATION
    expected = reference(torch.tensor(scaled).permute(0, 3, 1, 2)).pooler_output.detach().numpy()
    for given in (pictures, 255 * pictures, 2 * pictures - 1):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(pretrained, "_MOST_SIDE", 112)
            np.testing.assert_allclose(pretrained.of_dinov2(tmp_path, "tiny")(given), expected, atol=2e-3)
