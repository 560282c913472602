import base64
import io
import threading

import numpy as np
from PIL import Image

from dsource import DataSource


class Squares(DataSource):
    def get_inputs(self, mode, batch_size=None):
        return [(np.zeros((batch_size or 1, 8, 8, 1), "float32"), np.zeros(batch_size or 1, "int64"))] * 2


def test_pictures_come_from_the_source_s_own_visualization(profile):
    class Red(Squares):
        def feature_vis(self, features):
            return lambda axes: axes.set_facecolor("red")

    (picture,) = profile.with_pictures(Red(), batch_size=1).pictures
    pixels = np.asarray(Image.open(io.BytesIO(base64.b64decode(picture.png))).convert("RGB"))
    assert (pixels == (255, 0, 0)).all(axis=-1).mean() > 0.2


def test_a_visualization_that_fails_leaves_a_reason(profile):
    class Broken(Squares):
        def label_vis(self, label):
            raise KeyError("no such class")

    result = profile.with_pictures(Broken(), batch_size=1)
    assert result.pictures[0].png is None
    assert "no such class" in result.to_html()


def test_a_visualization_that_hangs_is_given_up(profile, monkeypatch):
    release = threading.Event()

    class Stuck(Squares):
        def vis_inputs(self, *args, **options):
            release.wait()

    monkeypatch.setattr("dsource.profiling.pictures._SECONDS", 0.2)
    (picture,) = profile.with_pictures(Stuck()).pictures
    release.set()
    assert "not ready within 0.2 s" in picture.caption
