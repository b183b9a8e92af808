"""Fine-tunes a pretrained DistilBERT under Hugging Face's Trainer, and logs its energy per token to MLflow.

Run: pip install ".[transformers]" && python examples/finetune_distilbert.py --batch-size 8
With no GPU, set ENERGY_TRACKING_DEVICES=simulated. After a second run with another batch size:
energy-tracking compare --experiment distilbert-reviews
"""

import argparse

import mlflow
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    BatchEncoding,
    EvalPrediction,
    PreTrainedTokenizerBase,
    Trainer,
    TrainingArguments,
    set_seed,
)

from energy_tracking.transformers import EnergyCallback

MODEL = "distilbert/distilbert-base-uncased"
# Made-up reviews. The held-out ones use other words, which only a pretrained model can know.
SUBJECTS = ["The film", "Our dinner", "This novel", "The concert"]
PRAISE = ["was wonderful", "was a real delight", "made my whole week", "was superb", "deserves a prize", "was great"]
BLAME = ["was dreadful", "was a waste of money", "ruined my evening", "was awful", "bored me stiff", "was terrible"]
HELD_OUT_SUBJECTS = ["The hotel", "Their new album"]
HELD_OUT_PRAISE = ["was excellent", "was lovely", "is a joy", "could not have been better"]
HELD_OUT_BLAME = ["was horrible", "was dull", "is a mess", "left me disappointed"]


def reviews(
    tokenizer: PreTrainedTokenizerBase, subjects: list[str], praise: list[str], blame: list[str]
) -> list[BatchEncoding]:
    """Give every subject every opinion, with the label 1 for praise and 0 for blame."""
    examples = []
    for subject in subjects:
        for label, opinions in enumerate([blame, praise]):
            for opinion in opinions:
                example = tokenizer(f"{subject} {opinion}.")
                example["label"] = label
                examples.append(example)
    return examples


def accuracy(prediction: EvalPrediction) -> dict[str, float]:
    """Return the share of reviews that were labelled rightly."""
    return {"accuracy": (prediction.predictions.argmax(axis=1) == prediction.label_ids).mean()}


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tune DistilBERT, and track its energy.")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--epochs", type=int, default=4)
    options = parser.parse_args()

    mlflow.set_tracking_uri("sqlite:///mlflow.db")
    mlflow.set_experiment("distilbert-reviews")
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    arguments = TrainingArguments(
        output_dir="checkpoints",
        run_name=f"batch-{options.batch_size}",
        per_device_train_batch_size=options.batch_size,
        num_train_epochs=options.epochs,
        eval_strategy="epoch",
        save_strategy="no",
        report_to="mlflow",
        include_num_input_tokens_seen="non_padding",  # which makes a token the unit of the training's figures
    )
    set_seed(arguments.seed)  # before the model is made, as its new head starts at random
    trainer = Trainer(
        AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=2),
        arguments,
        train_dataset=reviews(tokenizer, SUBJECTS, PRAISE, BLAME),
        eval_dataset=reviews(tokenizer, HELD_OUT_SUBJECTS, HELD_OUT_PRAISE, HELD_OUT_BLAME),
        processing_class=tokenizer,
        compute_metrics=accuracy,
        callbacks=[EnergyCallback()],
    )
    trainer.train()  # which ends with the table of energy
    accuracies = [entry["eval_accuracy"] for entry in trainer.state.log_history if "eval_accuracy" in entry]
    print(f"Accuracy on held-out reviews: {accuracies[-1]:.1%}")


if __name__ == "__main__":
    main()
