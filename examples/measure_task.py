"""Energy of one whole task, repeated in trials. Every call resets its weights, trains and predicts.

With no GPU: ENERGY_TRACKING_DEVICES=simulated python examples/measure_task.py
"""

import hashlib

import torch

from energy_tracking import measure


class TrainAndPredict:
    def __init__(self, device: str) -> None:
        torch.manual_seed(0)
        self.inputs = torch.randn(512, 16, device=device)
        self.labels = (self.inputs[:, 0] > self.inputs[:, 1]).long()
        self.queries = torch.randn(128, 16, device=device)
        self.model = torch.nn.Linear(16, 2).to(device)
        self.initial = {name: weights.clone() for name, weights in self.model.state_dict().items()}

    def run(self) -> None:
        self.model.load_state_dict(self.initial)
        optimizer = torch.optim.SGD(self.model.parameters(), lr=0.5)
        for _ in range(30):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(self.model(self.inputs), self.labels).backward()
            optimizer.step()
        self.predictions = self.model(self.queries).argmax(dim=1)

    def outputs(self) -> tuple[torch.Tensor, dict[str, str]]:
        weights = self.model.weight.detach().cpu().numpy()
        return self.predictions, {"weights_sha256": hashlib.sha256(weights.tobytes()).hexdigest()}


task = TrainAndPredict("cuda" if torch.cuda.is_available() else "cpu")
result = measure(task, trials=2, target_seconds=2.0, scope="Resets the weights, trains for 30 steps and predicts.")

print(result)
print("Predictions repeated:", result["repeat_predictions_equal"])
