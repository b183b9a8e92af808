"""Energy per training step and per prediction, in the run of the Trainer's MLFlowLogger.

With no GPU: ENERGY_TRACKING_DEVICES=simulated python examples/lightning_callback.py
"""

import lightning
import torch
from lightning.pytorch.loggers import MLFlowLogger
from torch.utils.data import DataLoader, TensorDataset

from energy_tracking import EnergyCallback


class Regression(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(16, 128), torch.nn.ReLU(), torch.nn.Linear(128, 1))

    def training_step(self, batch: list[torch.Tensor], index: int) -> torch.Tensor:
        inputs, targets = batch
        return torch.nn.functional.mse_loss(self.layers(inputs), targets)

    def predict_step(self, batch: list[torch.Tensor], index: int) -> torch.Tensor:
        return self.layers(batch[0])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters())


lightning.seed_everything(0)
inputs = torch.randn(4096, 16)
loader = DataLoader(TensorDataset(inputs, inputs.sin().sum(dim=1, keepdim=True)), batch_size=32)

energy = EnergyCallback()
logger = MLFlowLogger("regression", tracking_uri="sqlite:///mlflow.db")
trainer = lightning.Trainer(callbacks=[energy], logger=logger, devices=1, max_epochs=3, enable_checkpointing=False)
model = Regression()
trainer.fit(model, loader)
trainer.predict(model, loader)

print(energy.record)
