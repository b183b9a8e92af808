import math

import numpy as np
import pytest
import torch

from energy_tracking.integrations.batches import batch_size


@pytest.mark.parametrize(
    "batch",
    [
        torch.ones(4, 7),
        (torch.ones(4, 7), torch.ones(4)),
        {"ids": np.ones((4, 9)), "text": ["a", "b", "c", "d"], "weight": torch.tensor(1.0)},
        [torch.ones(3, 32, 32)] * 4,
    ],
)
def test_the_size_on_which_all_parts_agree(batch):
    assert batch_size(batch) == 4


@pytest.mark.parametrize("batch", [None, 7, [], (torch.ones(4), torch.ones(5))])
def test_no_guess_where_there_is_none(batch):
    assert math.isnan(batch_size(batch))
