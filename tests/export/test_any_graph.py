"""C for users' own models, for fits of tables, and for pretrained models."""

import ast
import re

import numpy as np
import pandas as pd
import pytest

import ggnet as gg
from ggnet import ops
from ggnet.tabular.readers import key_of
from tests.export import samples
from tests.export.programs import expected, link, randomized
from tests.helpers import assert_close, integers, normal
from tests.pretrained import tiny
from tests.pretrained.test_architectures import OF_IMAGES, OF_TEXT

pytestmark = pytest.mark.slow


def with_shape(model, *shape, dtype=None):
    x = gg.Input(shape, dtype=dtype)
    return gg.Model(x, model(x))


def test_models_of_one_s_own(tmp_path, subtests):
    models = {name: randomized(make()) for name, make in samples.OWN.items()}
    models["own indices"] = samples.with_function(lambda x: ops.take_along_axis(x, ops.argsort(x, 1), 1))
    keeps_its_class = "a subclass", "a residual subclass", "its own predict_step"
    models = {name: one if name in keeps_its_class else with_shape(one, 9, 4) for name, one in models.items()}
    x, exported = normal(3, 9, 4), link(tmp_path, models)
    assert {name for name, one in exported.items() if one.has_frame} >= {"a cell", "tied", "remat", *keeps_its_class}
    for name, one in exported.items():
        with subtests.test(name):
            for by_frames in {False, one.has_frame}:
                assert_close(one.predict(x, by_frames), expected(one.model, x))


def row_by_the_header(header, frame):
    """What a user would fill in."""

    def column(line):
        name, _, about = line.partition(": ")
        if name not in frame:
            return np.zeros(len(frame))
        if "days" in about or "share" in about:
            return np.modf(samples.days(frame[name]))["days" in about]
        if codes := {
            key_of(ast.literal_eval(level)): int(code) for code, level in re.findall(r"(\d+) for ('.*?')", about)
        }:
            return [np.nan if pd.isna(x) else codes.get(key_of(x), len(codes)) for x in frame[name]]
        return frame[name].astype(float)

    listed = " ".join(header[header.index("input[0]") :].partition("*/")[0].split())
    return np.column_stack([column(line.strip()) for line in re.split(r"input\[\d+\]:", listed)[1:]])


@pytest.mark.filterwarnings("ignore")
def test_fits_take_their_raw_columns(tmp_path, subtests):
    fits = {name: samples.fitted(name) for name in samples.FITS}
    for name, one in link(tmp_path, {name: fit for name, (fit, _) in fits.items()}).items():
        with subtests.test(name):
            fit, new = fits[name]
            # C takes floats.
            new = new.astype(dict.fromkeys(new.select_dtypes(float), np.float32))
            samples.assert_same_answers(one.predict(row_by_the_header(one.header, new))[0], samples.answers(fit, new))


def test_pretrained_models(tmp_path, subtests):
    models, inputs = {}, {}
    for case in ("yarn", "mistral", "gpt2", "bert classes", "roberta words", "resnet", "dinov2"):
        name, options, *size = (OF_TEXT | OF_IMAGES)[case]
        tiny.checkpoint(tmp_path / case, name, **options)
        inputs[case] = x = integers(256, 2, *size[0], 3) if size else tiny.token_ids()
        models[case] = with_shape(gg.pretrained.load(tmp_path / case), *x.shape[1:], dtype=None if size else "int32")
    exported = link(tmp_path, models)
    assert {case for case, one in exported.items() if one.has_frame} == {"yarn", "mistral", "gpt2"}
    for case, one in exported.items():
        with subtests.test(case):
            assert_close(one.predict(inputs[case], one.has_frame), expected(one.model, inputs[case]))


def test_a_model_that_acts_by_its_length_is_exported_whole(tmp_path):
    def checked(x):
        assert x.shape[1] == 12
        return 2 * x

    functions = checked, lambda x: x / min(x.shape[1], 64), lambda x: x if x.shape[1] > 100 else 2 * x
    x = normal(2, 12, 4)
    for one in link(tmp_path, {n: samples.with_function(f, (12, 4)) for n, f in enumerate(functions)}).values():
        assert not one.has_frame
        assert_close(one.predict(x), expected(one.model, x))
