"""Fine-tunes a pretrained ResNet-18 on handwritten digits under Lightning, and logs its energy to MLflow.

Run: pip install timm && python examples/finetune_resnet.py --batch-size 32
With no GPU, set ENERGY_TRACKING_DEVICES=simulated. After a second run with another batch size:
energy-tracking compare --experiment resnet18-digits
"""

import argparse

import lightning
import timm
import torch
from lightning.pytorch.loggers import MLFlowLogger
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, TensorDataset, random_split

from energy_tracking import EnergyCallback


class DigitClassifier(lightning.LightningModule):
    """A ResNet-18 that was trained on ImageNet, with a new head for the ten digits."""

    def __init__(self) -> None:
        super().__init__()
        self.network = timm.create_model("hf-hub:timm/resnet18.a1_in1k", pretrained=True, num_classes=10, in_chans=1)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        images, labels = batch
        return torch.nn.functional.cross_entropy(self.network(images), labels)

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        images, labels = batch
        is_right = self.network(images).argmax(dim=1) == labels
        self.log("accuracy", is_right.float().mean())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-3)


def digits() -> TensorDataset:
    """Load scikit-learn's 1,797 digits, enlarged from 8 pixels a side to a size that a ResNet can use."""
    data = load_digits()
    images = torch.tensor(data.images / 16, dtype=torch.float32).unsqueeze(1)
    return TensorDataset(torch.nn.functional.interpolate(images, size=32, mode="bilinear"), torch.tensor(data.target))


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tune ResNet-18, and track its energy.")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--epochs", type=int, default=2)
    options = parser.parse_args()

    lightning.seed_everything(0)
    training, validation = random_split(digits(), [0.8, 0.2])
    logger = MLFlowLogger("resnet18-digits", run_name=f"batch-{options.batch_size}", tracking_uri="sqlite:///mlflow.db")
    logger.log_hyperparams(options)

    trainer = lightning.Trainer(
        callbacks=[EnergyCallback()],
        logger=logger,
        devices=1,
        max_epochs=options.epochs,
        log_every_n_steps=10,
        enable_checkpointing=False,
    )
    trainer.fit(
        DigitClassifier(),
        DataLoader(training, options.batch_size, shuffle=True),
        DataLoader(validation, options.batch_size),
    )
    print(f"Accuracy on held-out digits: {trainer.callback_metrics['accuracy']:.1%}")


if __name__ == "__main__":
    main()
