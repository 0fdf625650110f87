"""PyTorch's and Transformers' own sharding, in two real processes, against one process."""

import torch

from hf_mhc import MHCForCausalLM
from tests.support import manual, models, processes, sharded_training


def test_two_processes_end_with_the_connections_of_one(plain_folder, moved_folder, own_registries, tmp_path):
    manual.own_kinds()
    for kind in sharded_training.OTHER_KINDS:
        models.moved(connection=kind).save_pretrained(tmp_path / kind)
    script = ["-m", sharded_training.__name__, plain_folder, moved_folder, tmp_path]
    processes.torchrun(2, *script, CUDA_VISIBLE_DEVICES="")
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    models.assert_same(first, second)

    def change(found, folder):
        start = MHCForCausalLM.from_pretrained(folder).state_dict()
        return torch.cat([(value - start[name]).flatten() for name, value in found.items()])

    for way, found in first.items():
        folder = tmp_path / way if way in sharded_training.OTHER_KINDS else moved_folder
        folder = plain_folder if "plain" in way else folder
        expected = change(sharded_training.train(MHCForCausalLM.from_pretrained(folder), models.IDS), folder)
        assert (change(found, folder) - expected).norm() < (0.1 if "bf16" in way else 1e-3) * expected.norm(), way
