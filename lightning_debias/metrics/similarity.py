"""Cosine similarities of a linear classifier's (M, D) weights (Singh et al., Table 7).

The table's caption compares the two classes of a pair, and its text the two halves of one class.
"""

import torch.nn.functional as F
from torch import Tensor

from lightning_debias.bias.groups import IndexPairs, pair_columns
from lightning_debias.errors import InputError


def pair_similarity(weight: Tensor, pairs: IndexPairs) -> Tensor:
    """Return, for each pair, the similarity of the biased class's row and the context's.

    Both must be classes.

    >>> import torch
    >>> pair_similarity(torch.tensor([[1.0, 0], [3, 4]]), [(0, 1)])
    tensor([0.6000])
    """
    biased, context = pair_columns(pairs, weight.T)
    weight = weight.detach().float()
    return F.cosine_similarity(weight[biased], weight[context])


def split_similarity(weight: Tensor, pairs: IndexPairs, is_object: Tensor) -> Tensor:
    """Return, for each pair, the similarity of W_o and W_s in the biased class's row.

    Args:
        weight: The (M, D) weights.
        pairs: (biased, context) column indices.
        is_object: (D,) mask of the features in x_o, which must be half of them.

    >>> import torch
    >>> split_similarity(torch.tensor([[1.0, -2], [3, 4]]), [(0, 1)], torch.tensor([True, False]))
    tensor([-1.])
    """
    if 2 * int(is_object.sum()) != weight.shape[1]:
        raise InputError("W_o and W_s can be compared only when each has half of the features.")
    rows = weight.detach().float()[pair_columns(pairs, weight.T)[0]]
    is_object = is_object.to(rows.device)
    return F.cosine_similarity(rows[:, is_object], rows[:, ~is_object])
