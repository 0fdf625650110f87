"""Tools that know nothing of hf-mhc, and reach it through the checkpoint's one-line module."""

import json
import os
import subprocess
import sys
import time

import openai
import pytest
import torch

from tests.support import models, processes
from tests.support.models import IDS, assert_near


@pytest.fixture(params=["with the package", pytest.param("without", marks=pytest.mark.slow)])
def variables(request, tmp_path):
    """The environment of a tool's process."""
    if request.param == "without":
        (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['hf_mhc'] = None")
    return {"HF_HOME": tmp_path / "home", "HF_HUB_OFFLINE": 1, "PYTHONPATH": f"{tmp_path}{os.pathsep}{processes.ROOT}"}


@pytest.mark.slow
def test_lm_eval_scores_a_local_task(moved_folder, variables, tmp_path):
    text = "The tide turned at four."
    (tmp_path / "rows.jsonl").write_text(json.dumps({"text": text}))
    task = {
        "task": "tide",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "rows.jsonl")}},
        "test_split": "test",
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "text",
        "metric_list": [{"metric": "byte_perplexity"}],
    }
    (tmp_path / "tide.yaml").write_text(json.dumps(task))
    model = ["--model", "hf", "--model_args", f"pretrained={moved_folder},trust_remote_code=True", "--device", "cpu"]
    tasks = ["--include_path", tmp_path, "--tasks", "tide", "--output_path", tmp_path / "scores"]
    processes.run(sys.executable, "-m", "lm_eval", *model, *tasks, **variables)

    scores = json.loads(next((tmp_path / "scores").rglob("results*.json")).read_text())["results"]["tide"]
    ids = torch.tensor([[1, *models.tokenizer()(text).input_ids]])
    assert scores["byte_perplexity,none"] == pytest.approx(models.moved()(ids, labels=ids).loss.exp().item(), rel=1e-4)


def test_transformers_serve_answers_a_chat_request(moved_folder, variables, tmp_path):
    port, log = processes.free_port(), tmp_path / "log"
    messages = [{"role": "user", "content": "Hello"}]
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", moved_folder, "--trust-remote-code"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--device", "cpu"]
    environment = processes.environment(**variables)
    local = openai.DefaultHttpxClient(trust_env=False)
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0, http_client=local)
    with log.open("w") as sink, subprocess.Popen(command, env=environment, stdout=sink, stderr=sink) as server:
        try:
            for _ in range(600):
                assert server.poll() is None, log.read_text()
                try:
                    answer = client.chat.completions.create(model=str(moved_folder), messages=messages, max_tokens=12)
                    break
                except openai.APIConnectionError:
                    time.sleep(0.3)
        finally:
            server.kill()

    tokenizer = models.tokenizer()
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    expected = models.moved().generate(**prompt, max_new_tokens=12)[0, prompt.input_ids.shape[1] :]
    assert answer.choices[0].message.content == tokenizer.decode(expected, skip_special_tokens=True)


@pytest.mark.parametrize("backend", [None, "aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_generation_with_a_static_cache_and_compilation(backend):
    def generated(model, **settings):
        settings |= {"min_new_tokens": 4, "max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
        return torch.stack(model.generate(IDS, attention_mask=torch.ones_like(IDS), **settings).logits)

    model = models.moved()
    if backend:
        torch.compiler.reset()
        model.forward = torch.compile(model.forward, fullgraph=True, backend=backend)
    assert_near(generated(model, cache_implementation="static"), generated(models.moved()))
