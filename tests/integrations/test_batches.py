import math

import numpy as np
import pytest
import torch
from accelerate import PartialState
from accelerate.data_loader import prepare_data_loader, skip_first_batches
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, SequentialSampler

from energy_tracking.integrations.batches import samples_in

ROWS = [torch.zeros(50)] * 21


class Stream(IterableDataset):
    def __iter__(self):
        return iter(ROWS)


class Growing(BatchSampler):
    def __iter__(self):
        return iter([[0], [1, 2], [3, 4, 5]])


def time_first(rows):
    return [pad_sequence(rows)] * 2


def counts(loader):
    return [samples_in(batch, loader, index) for index, batch in enumerate(loader)]


@pytest.mark.parametrize("collate", [None, time_first, list, torch.cat, len])
def test_the_loader_knows_its_batches_whatever_their_shapes(collate):
    assert counts(DataLoader(ROWS, 8, collate_fn=collate)) == [8, 8, 5]
    assert counts(DataLoader(ROWS, 8, collate_fn=collate, drop_last=True)) == [8, 8]
    assert counts(DataLoader(ROWS, 8, collate_fn=collate, sampler=DistributedSampler(ROWS, 2, 0))) == [8, 3]


@pytest.mark.parametrize("collate", [None, time_first, torch.stack])
def test_a_stream_s_short_batch_is_told_by_its_shape(collate):
    assert counts(DataLoader(Stream(), 8, collate_fn=collate)) == [8, 8, 5]


def test_a_sampler_that_batches_in_its_own_way_is_not_taken_at_its_word():
    sampler = Growing(SequentialSampler(ROWS), 8, drop_last=True)
    assert counts(DataLoader(ROWS, batch_sampler=sampler)) == [1, 2, 3]
    assert all(map(math.isnan, counts(DataLoader(ROWS, batch_sampler=sampler, collate_fn=list))))


def test_a_sampler_may_give_whole_batches_to_the_data_set():
    sampler = BatchSampler(SequentialSampler(ROWS), 8, drop_last=False)
    assert counts(DataLoader(torch.stack(ROWS), batch_size=None, sampler=sampler)) == [8, 8, 5]


@pytest.mark.parametrize("skipped", [0, 1])
@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize(("ranks", "rank"), [(1, 0), (2, 0), (2, 1)])
def test_accelerate_s_loaders_are_counted_without_a_look_at_the_batch(ranks, rank, split, skipped):
    PartialState(cpu=True)
    loader = DataLoader(ROWS, 8, collate_fn=list)
    loader = prepare_data_loader(loader, num_processes=ranks, process_index=rank, split_batches=split)
    loader = skip_first_batches(loader, skipped)
    true_sizes = [len(batch) for batch in loader]
    assert [samples_in(None, loader, index) for index in range(len(true_sizes))] == true_sizes


@pytest.mark.parametrize(
    "batch",
    [
        (torch.ones(4, 7), torch.ones(4)),
        (torch.ones(4, 7), torch.ones(4, 1)),
        {"ids": np.ones((4, 9)), "text": ["a", "b", "c", "d"], "weight": torch.tensor(1.0)},
        {"input_ids": torch.ones(4, 9), "attention_mask": torch.ones(4, 9)},
        torch.ones(4, 3, 8, 8),
    ],
)
def test_without_a_loader_shapes_count_where_they_leave_no_doubt(batch):
    assert samples_in(batch, None, 0) == 4


@pytest.mark.parametrize(
    "batch",
    [
        None,
        7,
        [],
        (torch.ones(4), torch.ones(5)),
        time_first(ROWS),
        ROWS,
        [torch.ones(1, 160), torch.ones(1, 170)],
        [torch.ones(3, 32, 32)] * 4,
    ],
)
def test_no_guess_where_shapes_leave_a_doubt(batch):
    assert math.isnan(samples_in(batch, [batch], 0))
