"""Install vLLM and this project into the running environment: `python tests/served/install.py VLLM TORCH`."""

import importlib.metadata
import re
import shutil
import subprocess
import sys

FOR_A_GPU = re.compile(
    r"torch|nv|cuda|flashinfer|tilelang|quack|tokenspeed|humming|apache-tvm|fastsafe|instant|pynv", re.I
)


def install(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "install", *arguments], check=True)


if __name__ == "__main__":
    vllm, torch = sys.argv[1:]
    ours = ("-e", ".", "hypothesis", "num2words", "pytest")
    if shutil.which("nvidia-smi"):
        install(vllm, *ours)
    else:
        # The wheel is built for CUDA. Its other requirements, with their pins, are resolved together with ours.
        install("--no-deps", vllm)
        needs = [each for each in importlib.metadata.requires("vllm") if not FOR_A_GPU.match(each)]
        install(*(each for each in needs if "extra ==" not in each), torch, "triton", *ours)
