"""The recipe for two machines, at a tiny size, on two hosts in network namespaces that this test makes."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
import uuid

import pytest
from safetensors.torch import load_file

from tests.support import data, models, processes

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("ip") or os.geteuid() != 0, reason="Network namespaces need root and `ip`."),
]

ADDRESSES = "10.77.0.1", "10.77.0.2"  # Known only inside the two namespaces, which reach nothing else.
STEPS = 40


@pytest.fixture(scope="module")
def hosts():
    names = [f"hf-mhc-{uuid.uuid4().hex[:8]}" for _ in ADDRESSES]
    with contextlib.ExitStack() as stack:
        for name in names:
            processes.run("ip", "netns", "add", name)
            stack.callback(processes.run, "ip", "netns", "delete", name)
        processes.run("ip", "-n", names[0], "link", "add", "wire", "type", "veth", "peer", "wire", "netns", names[1])
        for name, address in zip(names, ADDRESSES, strict=True):
            for command in (f"address add {address}/30 dev wire", "link set wire up", "link set lo up"):
                processes.run("ip", "-n", name, *command.split())
        yield names


@pytest.fixture
def launched(hosts, plain_folder, tmp_path):
    corpus = data.write(tmp_path / "rows.jsonl", [f"The tide turned at {hour} bells." for hour in range(900)])
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    keys = {f"model.config.{name}": size for name, size in (sizes | {"vocab_size": 260}).items()} | {
        "model.config.attention_dropout": 0.1,
        "model.tokenizer": plain_folder,
        "data.train": corpus,
        "data.max_length": 16,
        "data.max_eval_rows": 2,
        "data.shuffle_buffer": 8,
        "training.parallelism_config": "{dp_shard_size: 2}",
        "training.max_tokens": STEPS * 8 * 16,
        "training.gradient_accumulation_steps": 1,
        "training.save_steps": 4,
        "training.bf16": "false",
        "training.use_cpu": "true",
    }
    command = ["-m", "hf_mhc", "train", processes.ROOT / "recipes/llama-1b/pretraining.yaml", "--traceback"]
    command += [f"{key}={value}" for key, value in keys.items()]
    launcher = [
        sys.executable,
        "-m",
        "accelerate.commands.launch",
        "--num_processes",
        2,
        "--main_process_ip",
        ADDRESSES[0],
    ]
    launcher += ["--config_file", processes.ROOT / "recipes/launch/two-machines.yaml"]
    variables = processes.environment(GLOO_SOCKET_IFNAME="wire", OMP_NUM_THREADS=1, HF_HUB_OFFLINE=1)

    def end(host):
        """The launcher gives each worker a session of its own."""
        for pid in processes.run("ip", "netns", "pids", host).stdout.split():
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)

    def launch(folders, kills_at=None):
        """Each host works in one of `folders`. The second dies once `kills_at` exists."""
        log, running = tmp_path / "log.txt", []
        try:
            with log.open("w") as file:
                for rank, (host, folder) in enumerate(zip(hosts, folders, strict=True)):
                    folder.mkdir(exist_ok=True)
                    words = map(str, ["ip", "netns", "exec", host, *launcher, "--machine_rank", rank, *command])
                    running.append(subprocess.Popen(list(words), cwd=folder, env=variables, stdout=file, stderr=file))
            deadline = time.monotonic() + 600
            while kills_at and not kills_at.exists() and running[0].poll() is None and time.monotonic() < deadline:
                time.sleep(0.01)
            if kills_at:
                end(hosts[1])
            assert [each.wait(600) != 0 for each in running] == [bool(kills_at)] * 2, log.read_text()
        finally:
            for host in hosts:
                end(host)

    return launch


def test_hosts_with_folders_of_their_own_outlast_a_kill_and_end_as_those_with_one_folder(launched, tmp_path):
    launched([tmp_path / "shared"] * 2)
    apart, out = [tmp_path / "first", tmp_path / "second"], tmp_path / "first/out/llama-1b"
    launched(apart, kills_at=out / "checkpoint-8/rng_state_1.pth")
    assert (out / "checkpoint-8").is_dir() and not (out / "model.safetensors").exists()
    launched(apart)
    log = (tmp_path / "log.txt").read_text()
    assert "tokens_seen': 5120," in log and "tokens_seen': 512," not in log
    models.assert_same(*(load_file(tmp_path / name / "out/llama-1b/model.safetensors") for name in ("first", "shared")))
    assert not processes.contents(tmp_path / "second")
