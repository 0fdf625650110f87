import itertools

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_mhc.diagnostics.copies import is_copy

DOCUMENTS = st.lists(st.lists(st.integers(0, 2), min_size=2, max_size=8), min_size=1, max_size=3)


def copies_in(tokens):
    pairs = list(itertools.pairwise(tokens))
    return [pair in pairs[:place] for place, pair in enumerate(pairs)]


@settings(derandomize=True, deadline=None)
@given(DOCUMENTS)
def test_a_copy_has_followed_its_predecessor_in_the_same_row_and_document(documents):
    tokens = [token for document in documents for token in document]
    rows = torch.tensor([tokens, tokens[::-1]])
    assert is_copy(rows).tolist() == [copies_in(tokens), copies_in(tokens[::-1])]

    positions = torch.tensor([[place for document in documents for place in range(len(document))]])
    within_documents = is_copy(rows[:1], positions)[positions[:, 1:] > 0]
    assert within_documents.tolist() == [each for document in documents for each in copies_in(document)]
