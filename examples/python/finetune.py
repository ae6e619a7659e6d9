"""Fine-tunes a pretrained Hugging Face encoder to tell a noun's category from its definition.

    gradpool serve &
    python finetune.py & python finetune.py &

Kill a worker or start another at any time. It needs `transformers`, and WordNet from Debian's
wordnet-base.
"""

import argparse
import itertools
from pathlib import Path

import torch
import transformers

import gradpool.torch


def read_definitions(path):
    """Each line has its category as its second field, and its definition after a bar."""
    lines = [line for line in path.read_text().splitlines() if not line.startswith(" ")]
    return [(line.partition("|")[2].strip(), int(line.split()[1])) for line in lines]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--data", type=Path, default=Path("/usr/share/wordnet/data.noun"))
    parser.add_argument("--steps", type=int, default=300)
    arguments = parser.parse_args()

    data = read_definitions(arguments.data)
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    net = transformers.AutoModelForSequenceClassification.from_pretrained(
        arguments.model, num_labels=1 + max(label for _, label in data)
    ).train()

    optimizer = torch.optim.AdamW(net.parameters(), lr=3e-4)
    optimizer = gradpool.torch.DistributedOptimizer(optimizer, net, name="finetune", max_norm=1.0)
    optimizer.attach(transformers.get_linear_schedule_with_warmup(optimizer, 10, arguments.steps))
    loader = gradpool.torch.ElasticLoader(data, batch_size=16)

    for texts, labels in itertools.chain.from_iterable(itertools.repeat(loader)):
        if optimizer.global_step >= arguments.steps:
            break
        inputs = tokenizer(texts, padding=True, truncation=True, max_length=32, return_tensors="pt")
        loss = net(**inputs, labels=labels).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step(weight=len(labels), metrics={"loss": loss})
        if optimizer.accepted:
            step = optimizer.result
            print(f"step {step.step}: loss {step.metrics['loss']:.3f} from {step.count} workers")


if __name__ == "__main__":
    main()
