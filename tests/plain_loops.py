"""Plain PyTorch scripts of many shapes, none of which knows of the package.

Their models queue work on a simulated GPU. Each script tells `truth` what it turns to, and returns its true counts: the
invocations and the samples of each task.
"""

import copy
import itertools
from collections import defaultdict

import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import rig

SCRIPTS = {}


def script(function):
    SCRIPTS[function.__name__] = function
    return function


class Truth:
    """When the GPU turned from one task to the next."""

    def __init__(self):
        self.board, self.turns = rig.boards()[0], []

    def __call__(self, task):
        self.turns.append((task, max(rig.now(), self.board.free_at())))

    def joules(self):
        by_task = defaultdict(float)
        for (task, start_s), (_, end_s) in itertools.pairwise(self.turns):
            by_task[task] += self.board.joules(start_s, end_s).total
        return by_task


@torch.library.custom_op("plain_loops::draw", mutates_args=())
def draw(values: torch.Tensor, watts: float, seconds: float) -> torch.Tensor:
    rig.boards()[0].launch(watts, seconds)
    return values.clone()


def remember(ctx, inputs, output):
    ctx.work = inputs[1:]


draw.register_fake(lambda values, watts, seconds: torch.empty_like(values))
draw.register_autograd(
    lambda ctx, grad: (draw(grad, ctx.work[0] + 60, 2 * ctx.work[1]), None, None), setup_context=remember
)


class Net(nn.Module):
    """Its forward pass takes that long on the GPU, and its backward pass twice as long."""

    def __init__(self, seconds=0.02, watts=170.0):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, 4))
        self.seconds, self.watts = seconds, watts

    def forward(self, inputs):
        return draw(self.layers(inputs), self.watts, self.seconds)


class SlowToSave:
    def __reduce__(self):
        torch.cuda.synchronize()
        rig.sleep(0.8)
        return int, ()


def loader(samples, batch_size=32, **options):
    return DataLoader(TensorDataset(torch.randn(samples, 4), torch.randn(samples, 4)), batch_size, **options)


def adam(model):
    return torch.optim.AdamW(model.parameters(), 1e-3)


def loss_of(model, inputs, targets):
    return nn.functional.mse_loss(model(inputs), targets)


def train_step(model, optimizer, *batch):
    optimizer.zero_grad()
    loss_of(model, *batch).backward()
    optimizer.step()


@script
def epochs_with_validation_and_checkpoints(truth):
    model, train, valid = Net(), loader(3210, shuffle=True), loader(650)
    optimizer = adam(model)
    for _ in range(3):
        truth("train")
        model.train()
        for batch in train:
            train_step(model, optimizer, *batch)
        truth("validation")
        model.eval()
        with torch.no_grad():
            for batch in valid:
                loss_of(model, *batch)
        truth("checkpoint")
        torch.save([model.state_dict(), SlowToSave()], "model.pt")
    return {"train": (303, 9630), "validation": (63, 1950), "checkpoint": (3, None)}


@script
def accumulation_with_clipping(truth):
    model, train = Net(0.01), loader(3200, 16)
    optimizer = adam(model)
    truth("train")
    for _ in range(2):
        for index, batch in enumerate(train, start=1):
            (loss_of(model, *batch) / 4).backward()
            if index % 4 == 0:
                nn.utils.clip_grad_norm_(model.parameters(), 1)
                optimizer.step()
                optimizer.zero_grad()
    return {"train": (100, 6400)}


@script
def gan(truth):
    generator, critic = Net(0.01), Net(0.008, 120.0)
    for_generator, for_critic = adam(generator), adam(critic)
    truth("train")
    for real, _ in loader(4800):
        with torch.no_grad():
            fake = generator(torch.randn(32, 4))
        for_critic.zero_grad()
        (critic(fake).mean() - critic(real).mean()).backward()
        for_critic.step()
        for_generator.zero_grad()
        (-critic(generator(torch.randn(32, 4))).mean()).backward()
        for_generator.step()
    return {"train": (150, 4800)}


@script
def q_learning(truth):
    policy = Net(0.01)
    target, optimizer = copy.deepcopy(policy).eval(), adam(policy)
    truth("train")
    for tick in range(1, 601):
        with torch.no_grad():
            policy(torch.randn(2, 4)).argmax()
        if tick % 4 == 0:
            with torch.no_grad():
                values = target(torch.randn(32, 4))
            train_step(policy, optimizer, torch.randn(32, 4), values)
        if tick % 100 == 0:
            with torch.no_grad():
                for old, new in zip(target.parameters(), policy.parameters(), strict=True):
                    old.copy_(new)
    return {"train": (150, None)}


@script
def actor_and_critic_after_rollouts(truth):
    actor, critic = Net(0.015), Net(0.015)
    for_actor, for_critic = adam(actor), adam(critic)
    for _ in range(8):
        truth("validation")
        with torch.no_grad():
            for _ in range(60):
                actor(torch.randn(2, 4))
        truth("train")
        for model, optimizer in ((actor, for_actor), (critic, for_critic)):
            for _ in range(10):
                train_step(model, optimizer, torch.randn(32, 4), torch.randn(32, 4))
    return {"train": (160, None), "validation": (8, None)}


@script
def mixed_precision(truth):
    model, scaler = Net(), torch.amp.GradScaler("cpu")
    optimizer = adam(model)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 150)
    truth("train")
    for batch in loader(4830, drop_last=True):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            loss = loss_of(model, *batch)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        schedule.step()
    return {"train": (150, 4800)}


@script
def evaluation_in_mid_epoch(truth):
    model, valid = Net(), loader(320)
    optimizer = adam(model)

    @torch.inference_mode()
    def evaluate():
        truth("validation")
        model.eval()
        for batch in valid:
            loss_of(model, *batch)
        model.train()
        truth("train")

    for index, batch in enumerate(loader(6400)):
        if index % 40 == 0:  # with a training batch in hand, and also before the first step
            evaluate()
        train_step(model, optimizer, *batch)
    return {"train": (200, 6400), "validation": (50, 1600)}


@script
def no_gradients_for_each_batch_and_no_eval_mode(truth):
    model, train, valid = Net(), loader(1600), loader(400)
    optimizer = adam(model)
    for _ in range(3):
        truth("train")
        for batch in train:
            train_step(model, optimizer, *batch)
        truth("validation")
        for batch in valid:
            with torch.no_grad():
                loss_of(model, *batch)
    return {"train": (150, 4800), "validation": (39, 1200)}


@script
def left_in_eval_mode(truth):
    model, train, valid = Net(), loader(1600), loader(400)
    optimizer = adam(model)
    for _ in range(3):
        truth("train")
        for batch in train:
            train_step(model, optimizer, *batch)
        truth("validation")
        model.eval()
        with torch.no_grad():
            for batch in valid:
                loss_of(model, *batch)
    return {"train": (150, 4800), "validation": (39, 1200)}


@script
def phases_of_the_transfer_learning_tutorial(truth):
    model, loaders = Net(), {"train": loader(1600), "validation": loader(400)}
    optimizer = adam(model)
    for _, phase in itertools.product(range(3), loaders):
        truth(phase)
        model.train(phase == "train")
        for batch in loaders[phase]:
            optimizer.zero_grad()
            with torch.set_grad_enabled(phase == "train"):
                loss = loss_of(model, *batch)
                if phase == "train":
                    loss.backward()
                    optimizer.step()
    return {"train": (150, 4800), "validation": (39, 1200)}


@script
def distillation_with_averaged_weights(truth):
    student, teacher = Net(0.01), Net(0.03, 250.0).eval()
    optimizer, averaged = adam(student), torch.optim.swa_utils.AveragedModel(student)
    truth("train")
    for inputs, _ in loader(4800):
        teacher.eval()
        with torch.no_grad():
            targets = teacher(inputs)
        train_step(student, optimizer, inputs, targets)
        averaged.update_parameters(student)
    return {"train": (150, 4800)}


@script
def whole_graph_with_evaluation_after_each_step(truth):
    model, nodes = Net(0.1), torch.randn(500, 4)
    optimizer = adam(model)
    for _ in range(60):
        truth("train")
        model.train()
        train_step(model, optimizer, nodes, nodes)
        truth("validation")
        model.eval()
        with torch.no_grad():
            model(nodes)
    return {"train": (60, None), "validation": (60, None)}


@script
def language_model_on_a_stream(truth):
    class Stream(IterableDataset):
        def __iter__(self):
            return ((torch.randn(4), torch.randn(4)) for _ in itertools.count())

    model, train, valid = Net(), iter(DataLoader(Stream(), 8)), iter(DataLoader(Stream(), 8))
    optimizer = adam(model)
    truth("train")
    for step in range(1, 101):
        for _ in range(2):
            loss_of(model, *next(train)).backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=True)
        if step % 25 == 0:
            truth("validation")
            with torch.no_grad():
                for _ in range(15):
                    loss_of(model, *next(valid))
            truth("train")
    return {"train": (100, 1600), "validation": (60, 480)}


@script
def two_loaders_and_a_new_optimizer_each_epoch(truth):
    model, labelled, unlabelled = Net(0.01), loader(800, 16), loader(2400, 48)
    sum(inputs.sum() for inputs, _ in labelled)
    for _ in range(3):
        optimizer = adam(model)
        next(iter(labelled)) if not truth.turns else None
        truth("train")
        for first, second in zip(labelled, unlabelled, strict=True):
            optimizer.zero_grad()
            (loss_of(model, *first) + loss_of(model, *second)).backward()
            optimizer.step()
    return {"train": (150, 9600)}


@script
def accelerate(truth):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=2), Net(0.01)
    model, optimizer, train, valid = accelerator.prepare(model, adam(model), loader(3180), loader(650))
    for _ in range(3):
        truth("train")
        model.train()
        for batch in train:
            with accelerator.accumulate(model):
                accelerator.backward(loss_of(model, *batch))
                optimizer.step()
                optimizer.zero_grad()
        truth("validation")
        model.eval()
        for batch in valid:
            with torch.no_grad():
                loss_of(model, *batch)
    AcceleratorState._reset_state(reset_partial_state=True)
    return {"train": (150, 9540), "validation": (63, 1950)}


@script
def compiled(truth):
    torch._dynamo.reset()
    model, train, valid = torch.compile(Net(), backend="aot_eager", fullgraph=True), loader(1600), loader(384)
    optimizer = adam(model)
    for _ in range(3):
        truth("train")
        model.train()
        for batch in train:
            train_step(model, optimizer, *batch)
        truth("validation")
        model.eval()
        with torch.no_grad():
            for batch in valid:
                loss_of(model, *batch)
    return {"train": (150, 4800), "validation": (36, 1152)}


@script
def long_test_after_the_training(truth):
    model = Net(0.05)
    optimizer = adam(model)
    truth("train")
    for batch in loader(3200):
        train_step(model, optimizer, *batch)
    truth("validation")
    model.eval()
    with torch.no_grad():
        for batch in loader(48_000):
            loss_of(model, *batch)
    truth(None)
    rig.boards()[0].launch(100, 2)
    return {"train": (100, 3200), "validation": (1500, 48_000)}


@script
def adversarial_training(truth):
    model, train = Net(0.01), loader(1600)
    optimizer = adam(model)
    truth("train")
    for _ in range(3):
        for inputs, targets in train:
            model.eval()
            (gradient,) = torch.autograd.grad(loss_of(model, inputs.requires_grad_(), targets), inputs)
            model.train()
            train_step(model, optimizer, inputs.detach() + 0.1 * gradient.sign(), targets)
    return {"train": (150, 4800)}
