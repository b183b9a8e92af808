"""Energy per call of a function and per pass through a block, in MLflow's active run.

With no GPU: ENERGY_TRACKING_DEVICES=simulated python examples/plain_loop.py
"""

import mlflow
import torch

from energy_tracking import flush, track_energy

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
model = torch.nn.Sequential(torch.nn.Linear(16, 128), torch.nn.ReLU(), torch.nn.Linear(128, 1)).to(device)
optimizer = torch.optim.Adam(model.parameters())
inputs = torch.randn(4096, 16, device=device)


@track_energy(samples=len, state=model)
def step(batch: torch.Tensor) -> None:
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(batch), batch.sin().sum(dim=1, keepdim=True)).backward()
    optimizer.step()


mlflow.set_tracking_uri("sqlite:///mlflow.db")
with mlflow.start_run():
    for _ in range(10):
        for batch in inputs.split(32):
            step(batch)
        with track_energy(name="evaluate", samples=len(inputs)), torch.no_grad():
            model(inputs)
    print(flush())
