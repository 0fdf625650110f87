import gc
import json
import shutil

import pytest
import torch
from peft import LoraConfig
from selenium import webdriver

import hf_mhc
from hf_mhc import retrofit
from hf_mhc.cli import main
from hf_mhc.diagnostics import Recorder
from tests.support import models
from tests.support.models import IDS, VARIANTS, assert_near

MARKUP = "<img src=x onerror=\"document.title='run'\"></dd> {{ 7 * 7 }} $x^2$ &amp;"


def with_h_res(h_res):
    model = retrofit(models.plain(), expansion_rate=2, manifold="unconstrained", dynamic=False)
    for name, parameter in models.connections(model).items():
        if name.endswith("bias_res"):
            parameter.data = torch.tensor(h_res).T.flatten()
    return model


def flat(report):
    return {name: torch.tensor([each[name] for each in report.sublayers]) for name in list(report.sublayers[0])[1:]}


def test_the_figures_of_a_known_matrix():
    model = with_h_res([[1.0, 0.0], [0.5, 1.5]])
    report = hf_mhc.inspect(model, IDS)
    first, second = report.sublayers[:2]
    assert (first["name"], len(report.sublayers), report.tokens) == ("layers.0.attn", 6, 24)
    assert first["h_res"] == [[1, 0], [0.5, 1.5]]
    assert first["pre"] + second["pre"] + first["post"] == pytest.approx([0.7, 0.3, 0.3, 0.7, 1, 1])
    expected = {"row_error": 1, "column_error": 0.5, "identity_distance": 0.5**0.5, "zero_share": 0.25}
    expected |= {"entropy": 0.5623 / 2, "forward_gain": 2, "backward_gain": 1.5, "movement": 0.5, "similarity": 1}
    assert {name: first[name] for name in expected} == pytest.approx(expected, abs=1e-4)
    assert (second["forward_gain"], second["backward_gain"]) == (3.5, 2.25)

    streams = model(IDS, output_streams=True).hidden_states[1]
    assert report.sublayers[2]["stream_norms"] == pytest.approx(streams.norm(dim=-1).mean((0, 1)).tolist())
    assert report.sublayers[2]["similarity"] == pytest.approx(
        torch.cosine_similarity(*streams.unbind(2), -1).mean().item()
    )


def test_the_composite_takes_later_sublayers_on_the_left():
    model = with_h_res([[1.0, 0.0], [0.0, 1.0]])
    model.model.layers[0].attn_hc.bias_res.data = torch.tensor([[3.0, 0], [0, 1]]).flatten()
    model.model.layers[0].ffn_hc.bias_res.data = torch.tensor([[1.0, 1], [0, 1]]).T.flatten()
    last = hf_mhc.inspect(model, IDS).sublayers[-1]
    assert (last["forward_gain"], last["backward_gain"]) == (4, 3)


def test_each_verdict():
    # The mixing has learned to average the streams, or streams that began apart are now written alike.
    averaged, rejoined = retrofit(models.plain()), retrofit(models.plain(), connection="grouped", stream_start="blocks")
    for name, parameter in models.connections(averaged).items():
        if name.endswith("bias_res"):
            parameter.data.zero_()
    for parameter in models.connections(rejoined).values():
        parameter.data.zero_()
    cases = {
        "not_moved": [retrofit(models.plain()), retrofit(models.plain(), connection="history")],
        "collapsed": [averaged, rejoined],
        "gain_growing": [with_h_res([[1.3, 0.0], [0.0, 1.0]]), with_h_res([[1e30, 0.0], [0.0, torch.nan]])],
        "well": [models.moved(), models.moved(connection="history"), models.moved(expansion_rate=1)],
    }
    for verdict, examples in cases.items():
        for model in examples:
            report = hf_mhc.inspect(model, IDS)
            assert json.loads(json.dumps(report.to_dict(), allow_nan=False))["verdict"] == verdict
            assert str(report).splitlines()[0].split(".")[0] in report.to_html()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"expansion_rate": 32},
        {"mixing_init": 0},
        {"mixing_temperature": 8},
        {"connection": "grouped", "boundary": "tables"},
        *({"manifold": name} for name in ("permutations", "simplex", "identity", "unconstrained")),
    ],
    ids=str,
)
def test_streams_that_started_equal_and_have_not_parted_are_no_fault(options):
    model = retrofit(models.plain(), **options)
    model.model.layers[1].attn_hc.bias.data[0] += 1
    report = hf_mhc.inspect(model, IDS)
    assert report.summary["similarity"] > 0.9999 and report.summary["movement"] > 0.01
    assert report.verdict == "well"


@pytest.mark.parametrize("variant", VARIANTS)
def test_padding_and_batching_change_nothing(variant):
    model, mask = models.moved(**VARIANTS[variant]), torch.ones_like(IDS)
    mask[1, 7:] = 0
    padded, apart = hf_mhc.inspect(model, IDS, mask), hf_mhc.inspect(model, iter([IDS[:1], IDS[1, :7]]))
    assert padded.tokens == apart.tokens == 19
    torch.testing.assert_close(flat(padded), flat(apart), rtol=1e-4, atol=1e-5)


def test_an_adapter_shows_its_own_connections():
    model = models.move_adapter(hf_mhc.get_peft_model(retrofit(models.plain()), LoraConfig()))
    report = hf_mhc.inspect(model, IDS)
    with model.disable_adapter():
        assert hf_mhc.inspect(model, IDS).verdict == "not_moved"
    assert_near(flat(report)["h_res"], flat(hf_mhc.inspect(model.merge_and_unload(), IDS))["h_res"])


def test_the_model_is_left_as_it_was():
    model = models.moved().train()
    model.lm_head.eval()
    hf_mhc.inspect(model, IDS)
    assert model.training and not model.lm_head.training
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


def test_memory_does_not_grow_with_the_batches():
    model, counts = models.moved(), []
    with Recorder(model):
        for _ in range(2):
            for _ in range(5):
                model(IDS)
            gc.collect()
            counts.append(sum(type(each) is torch.Tensor for each in gc.get_objects()))
    assert counts[1] == counts[0]


def test_bad_input_is_refused():
    with pytest.raises(ValueError, match="no mHC"):
        hf_mhc.inspect(models.plain(), IDS)
    for arguments in (["Some text"], [IDS[:, :0]], [[]], [IDS, torch.zeros_like(IDS)]):
        with pytest.raises(ValueError, match="token"):
            hf_mhc.inspect(models.moved(), *arguments)


def test_the_command(moved_folder, plain_folder, tmp_path, capsys):
    (tmp_path / "rows.txt").write_text("One row.\nAnother.\n")
    command = ["inspect", str(moved_folder), "--html", str(tmp_path / "report.html")]
    assert main([*command, "--json", "--data", str(tmp_path / "rows.txt")]) == 0
    assert json.loads(capsys.readouterr().out)["tokens"] == 18
    assert main(command) == 1
    assert "--overwrite" in capsys.readouterr().err
    assert main([*command, "--overwrite", "--prompt", MARKUP]) == 0
    assert capsys.readouterr().out.startswith("All is well.")
    assert "<img src=x" not in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert main(["inspect", str(plain_folder)]) == 1
    assert "no mHC to inspect" in capsys.readouterr().err


@pytest.mark.slow
def test_the_page_in_a_browser(moved_folder, tmp_path):
    folder, page = shutil.copytree(moved_folder, tmp_path / "<b>model"), tmp_path / "report.html"
    assert main(["inspect", str(folder), "--prompt", MARKUP, "--html", str(page)]) == 0
    settings = webdriver.ChromeOptions()
    settings.binary_location = shutil.which("chromium")
    quiet = "disable-quic no-first-run disable-background-networking disable-component-update disable-sync"
    for flag in f"headless disable-gpu no-sandbox {quiet}".split():
        settings.add_argument(f"--{flag}")
    settings.add_argument(f"--user-data-dir={tmp_path / 'profile'}")
    with webdriver.Chrome(settings, webdriver.ChromeService(shutil.which("chromedriver"))) as browser:
        browser.get(page.as_uri())
        shown = [browser.find_element("css selector", selector).text for selector in ("h1", "#model", "#text")]
        assert shown == ["All is well.", str(folder), MARKUP]
        assert browser.execute_script("return [...document.images].map(i => i.naturalWidth > 500)") == [True, True]
        assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
        assert len(browser.find_elements("css selector", "tbody tr")) == 6
