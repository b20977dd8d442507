"""Tunes a small BERT with transformers' Trainer. Interrupt it, and run it again to resume.

python examples/transformers_tuning.py runs/bert

The model is built from a config and the data is made up, so nothing is downloaded.
"""

import argparse
import tempfile

import torch
from torch.utils.data import StackDataset
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments, set_seed

from pyobjstore import trials
from pyobjstore.trials.transformers import ReportCallback

SHAPE = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}


def measure(prediction):
    return {"accuracy": (prediction.predictions.argmax(1) == prediction.label_ids).mean()}


def train(config, training, validation):
    set_seed(0)
    model = BertForSequenceClassification(BertConfig(vocab_size=20, max_position_embeddings=8, **SHAPE))
    with tempfile.TemporaryDirectory() as scratch:
        arguments = TrainingArguments(
            scratch,
            learning_rate=config["rate"],
            num_train_epochs=5,
            per_device_train_batch_size=32,
            per_device_eval_batch_size=256,
            eval_strategy="epoch",  # each evaluation is reported with a checkpoint
            save_strategy="no",
            logging_steps=10,
            disable_tqdm=True,
            report_to="none",
            use_cpu=True,
        )
        Trainer(
            model,
            arguments,
            train_dataset=training,
            eval_dataset=validation,
            compute_metrics=measure,
            callbacks=[ReportCallback()],
        ).train()


def make_data(rows, seed):
    """A sentence is positive if it has the word 7."""
    words = torch.randint(1, 20, (rows, 8), generator=torch.Generator().manual_seed(seed))
    return StackDataset(input_ids=words, labels=(words == 7).any(1).long())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory")
    parser.add_argument("--rates", type=float, nargs="+", default=[1e-5, 1e-3, 1e-2])
    options = parser.parse_args()

    validation = make_data(256, seed=1)
    results = trials.run(
        train,
        [{"rate": rate} for rate in options.rates],
        params={"training": make_data(1024, seed=0), "validation": validation},
        metric="eval_accuracy",
        mode="max",
        directory=options.directory,
        resume=True,
        raise_on_failure=True,
    )
    best = results.best(scope="all")
    model = BertForSequenceClassification.from_pretrained(best.best_checkpoint)
    guesses = model(validation.datasets["input_ids"]).logits.argmax(1)
    accuracy = (guesses == validation.datasets["labels"]).float().mean()
    print(f"Best trial: {best.number}, accuracy {accuracy:.4f} when loaded here")


if __name__ == "__main__":
    main()
