import gc
import json
import shutil
import types
import warnings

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


def with_write_gates(attention, ffn):
    model = retrofit(models.plain())
    for layer in model.model.layers:
        for connection, gate in ((layer.attn_hc, attention), (layer.ffn_hc, ffn)):
            connection.bias.data[4:] = torch.tensor(gate / 2).logit()
    return model


def panel_titles(figure):
    return [title.partition(":")[0] for axes in figure.axes if (title := axes.get_title("left"))]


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
        "writes_collapsed": [with_write_gates(0.45, 1.0), models.moved(stream_start="blocks")],
        "gain_growing": [with_h_res([[1.3, 0.0], [0.0, 1.0]]), with_h_res([[1e30, 0.0], [0.0, torch.nan]])],
        "well": [
            models.moved(),
            models.moved(connection="history"),
            models.moved(expansion_rate=1),
            with_write_gates(0.79, 0.3),
        ],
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


def test_small_write_gates_are_named_with_their_cause():
    report = hf_mhc.inspect(with_write_gates(0.2, 1.0), IDS)
    assert (report.summary["attention_post"], report.summary["post"]) == pytest.approx((0.2, 0.6))
    assert str(report).startswith("The write gates have collapsed. Their mean in attention is 0.20")
    assert "stream_start='blocks' initialises" in str(hf_mhc.inspect(models.moved(stream_start="blocks"), IDS))
    assert hf_mhc.inspect(retrofit(models.plain(), stream_start="blocks"), IDS).verdict == "not_moved"


@pytest.mark.parametrize("options", [{}, {"stream_start": "blocks"}, VARIANTS["softmax"], VARIANTS["warm"]], ids=str)
def test_the_initial_values_are_those_of_a_new_model(options):
    learned, new = (
        flat(hf_mhc.inspect(each, IDS)) for each in (models.moved(**options), retrofit(models.plain(), **options))
    )
    for name in ("pre", "post", "h_res"):
        assert_near(learned[f"initial_{name}"], new[name])


def test_the_pictures_show_the_initial_values_and_the_first_row_without_its_padding():
    model, mask = models.moved(), torch.ones_like(IDS)
    mask[0, :3] = 0
    report = hf_mhc.inspect(
        model, [{"input_ids": IDS, "attention_mask": mask}, IDS.flip(1)], tokenizer=models.tokenizer()
    )
    with hf_mhc.record_mappings(model) as found:
        model(IDS[:1, 3:])
    figures = report.figures()
    _, writes, _ = figures["Gates along one text"].axes
    expected = torch.cat([each.post.mean(-1) for each in found.values()])
    assert_near(torch.tensor(writes.images[0].get_array().data), expected)
    assert report.along_text[0].tokens == [models.tokenizer().decode([each]) for each in IDS[0, 3:].tolist()]
    for axes, name in zip(figures["Coefficients"].axes, ("initial_pre", "pre", "initial_post", "post"), strict=False):
        assert_near(torch.tensor(axes.images[0].get_array().data).T, flat(report)[name])


@pytest.mark.parametrize(
    ("options", "coefficients", "along_text", "curves"),
    [
        ({}, ["pre", "post", "H_res"], ["pre", "post", "H_res"], 6),
        (VARIANTS["grouped"], ["pre", "post"], ["pre", "post"], 3),
        ({"expansion_rate": 1}, ["post"], ["post"], 2),
        ({"dynamic": False, "manifold": "identity"}, ["pre", "post"], [], 3),
        (VARIANTS["history"], ["Weight of each state"], [], 3),
    ],
    ids=str,
)
def test_constant_panels_are_left_out(options, coefficients, along_text, curves):
    model = models.moved(**options)
    for name, parameter in models.connections(model).items():
        if "alpha_res" in name:
            parameter.data *= 5  # Sinkhorn's iteration then leaves an error that is more than rounding.
    titles = {title: panel_titles(figure) for title, figure in hf_mhc.inspect(model, IDS).figures().items()}
    assert titles["Coefficients"] == coefficients
    assert titles.get("Gates along one text", []) == along_text
    assert len(titles["Over depth"]) == curves


def test_tokens_stay_text_in_the_page_and_in_its_pictures():
    texts = ["<script>", r"$\frac$", "{{7*7}}", "\n", "語", "a" * 500]
    tokenizer = types.SimpleNamespace(decode=lambda ids: texts[ids[0]])
    report = hf_mhc.inspect(models.moved(), torch.arange(len(texts)), tokenizer=tokenizer)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Glyph|constrained_layout")
        page = report.to_html()
    assert "<script>" not in page and "<span>&lt;script&gt;</span>" in page and "<span>{{7*7}}</span>" in page
    labels = [each.get_text() for each in report.figures()["Gates along one text"].axes[-1].get_xticklabels()]
    assert labels == [*texts[:3], r"\n", r"\u8a9e", "a" * 13 + "…"]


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
    with pytest.raises(ValueError, match="loaded tokenizer"):
        hf_mhc.inspect(models.moved(), IDS, tokenizer="gpt2")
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
        assert browser.execute_script("return [...document.images].map(i => i.naturalWidth > 500)") == [True] * 3
        assert browser.find_element("css selector", ".tokens").text.endswith(MARKUP)
        assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
        assert len(browser.find_elements("css selector", "tbody tr")) == 6
