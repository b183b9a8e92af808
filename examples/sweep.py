"""An Optuna study that trades accuracy against joules, with a nested MLflow run for each trial.

Run: pip install optuna && python examples/sweep.py
"""

import mlflow
import optuna
import torch
from sklearn.datasets import load_digits

from energy_tracking import flush, track_energy

device = "cuda" if torch.cuda.is_available() else "cpu"
pixels, digits = load_digits(return_X_y=True)
images, labels = torch.tensor(pixels / 16, dtype=torch.float32).to(device), torch.tensor(digits).to(device)


def train(width, epochs):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(64, width), torch.nn.ReLU(), torch.nn.Linear(width, 10)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.003)
    for _ in range(epochs):
        for batch in torch.randperm(1400).split(100):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
    return (model(images[1400:]).argmax(dim=1) == labels[1400:]).float().mean().item()


def objective(trial):
    width, epochs = trial.suggest_int("width", 16, 1024, log=True), trial.suggest_int("epochs", 2, 12)
    with mlflow.start_run(run_name=f"trial-{trial.number}", nested=True):
        with track_energy(name="trial", samples=1400 * epochs) as call:
            accuracy = train(width, epochs)
        mlflow.log_params(trial.params)
        mlflow.log_metric("accuracy", accuracy)
    return accuracy, call.result()["energy_j"]  # with no sensor it is None, and Optuna fails the trial


study = optuna.create_study(directions=["maximize", "minimize"], sampler=optuna.samplers.TPESampler(seed=0))
with mlflow.start_run(run_name="study"):
    study.optimize(objective, n_trials=6)
    record = flush()  # the one closing idle, which all the trials share

print("Simulated energy." if record["source"] == "simulated" else "Measured energy.", "No other trial beats these:")
for best in sorted(study.best_trials, key=lambda each: each.values[1]):
    print(f"{best.values[0]:.1%} for {best.values[1]:,.1f} J: {best.params}")
