"""Threads that generate with one model at the same time do not affect each other."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support import models


@pytest.mark.parametrize(("variant", "calls"), [("sinkhorn", 1000), ("history with gains", 100), ("simplex", 100)])
def test_concurrent_generation_agrees_with_serial_and_leaks_nothing(variant, calls):
    model = models.moved(**models.VARIANTS[variant])

    def generate(index):
        prompt = models.IDS[: 1 + index % 2, : 1 + index % 10]
        settings = {"max_new_tokens": 2, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        return torch.stack(model.generate(prompt, attention_mask=torch.ones_like(prompt), **settings).logits)

    def live_objects_after(count):
        with ThreadPoolExecutor(4) as threads:
            for index, logits in enumerate(threads.map(generate, range(count))):
                models.assert_near(logits, serial[index % 10], 1e-5)
        gc.collect()
        return len(gc.get_objects())

    serial = [generate(index) for index in range(10)]
    assert live_objects_after(20) + calls // 2 > live_objects_after(calls)
