"""The library is light, the command line starts without PyTorch, and all that either imports is declared."""

import ast
import importlib.metadata
import re
import sys
import tomllib

from tests.support import processes


def test_help_and_a_mistyped_key_need_no_torch(tmp_path):
    (tmp_path / "recipe.yaml").write_text("model: {name_or_path: a}\ndata: {train: a.txt}\ntraining: {output_dir: out}")
    code = """
        import contextlib, sys
        from hf_mhc.cli import main

        with contextlib.suppress(SystemExit):
            main(["retrofit", "--help"])
        for command in ("train", "compare"):
            for mistake in ("data.max_lenght=3", "model.mhc.expansion_rat=2", "model.mhc_expansion_rate=0", "tune=all"):
                assert main([command, "recipe.yaml", mistake]) == 1
        assert "torch" not in sys.modules
    """
    done = processes.python(code, cwd=tmp_path)
    assert "--expansion-rate" in done.stdout and "Did you mean 'max_length'" in done.stderr


def test_the_library_adds_nothing_heavy_and_registers_before_transformers_is_imported(moved_folder):
    code = """
        import sys, hf_mhc
        from transformers import AutoModelForCausalLM, LlamaForCausalLM, TrainerCallback

        before = set(sys.modules)
        assert isinstance(AutoModelForCausalLM.from_pretrained(sys.argv[1]), hf_mhc.MHCForCausalLM)
        from hf_mhc import *
        added = {name.partition(".")[0] for name in set(sys.modules) - before} - before
        assert not added & {"pandas", "pyarrow", "datasets", "matplotlib", "scipy", "numba"}, added
        assert "hf_mhc.app" not in sys.modules
    """
    processes.python(code, moved_folder)


def test_every_imported_library_is_declared():
    def normalised(requirement):
        return re.sub(r"[._]", "-", re.match(r"[\w.-]+", requirement)[0].lower())

    project = tomllib.loads((processes.ROOT / "pyproject.toml").read_text())["project"]
    extras = [each for name, extra in project["optional-dependencies"].items() if name != "dev" for each in extra]
    declared, imported = set(map(normalised, project["dependencies"] + extras)), set()
    for path in processes.ROOT.glob("hf_mhc/**/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            names = [node.module] if isinstance(node, ast.ImportFrom) and not node.level else []
            names += [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            imported |= {name.partition(".")[0] for name in names}
    # PyTorch brings its own Triton, and only vLLM runs its plugin.
    outside = imported - sys.stdlib_module_names - {"hf_mhc", "triton", "vllm"}
    providers = importlib.metadata.packages_distributions()
    assert {name for name in outside if not declared & set(map(normalised, providers.get(name, [name])))} == set()
