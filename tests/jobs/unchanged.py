"""A training script that knows nothing of the package: `unchanged.py loop|lightning|transformers STEPS`.

Each step takes 50 ms at 200 W on the rig's first board.
"""

import sys

import torch

import rig

kind, steps = sys.argv[1], int(sys.argv[2])
board, cuda = rig.boards()[0], rig.stand_in_for_cuda()


def loss_of(weight):
    board.run(200, 0.05)
    return weight.sum()


if kind == "loop":
    optimizer = torch.optim.SGD([weight := torch.nn.Parameter(torch.ones(1))], lr=0.1)
    for _ in range(steps):
        loss_of(weight).backward()
        optimizer.step()
elif kind == "lightning":
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(1))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

        def training_step(self, batch, index):
            return loss_of(self.weight)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    lightning.Trainer(strategy=cuda.strategy(), max_epochs=1, **quiet).fit(Module(), range(steps))
else:
    import transformers

    class Model(torch.nn.Linear):
        def forward(self, inputs):
            return {"loss": loss_of(self.weight)}

    quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True, "use_cpu": True}
    arguments = transformers.TrainingArguments("out", max_steps=steps, **quiet)
    transformers.Trainer(Model(1, 1), arguments, train_dataset=[{"inputs": torch.ones(1)}] * 8 * steps).train()
