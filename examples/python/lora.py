"""Fine-tunes a pretrained language model with LoRA to write WordNet's definitions.

    gradpool run -n 3 --restarts 1 -- python lora.py

Kill a worker at any time, and another takes its place. With --plain it is one process under the
plain Trainer. It needs gradpool[transformers], peft, and WordNet from Debian's wordnet-base.
"""

import argparse
import os
import random
from pathlib import Path

import peft
import transformers

import gradpool.transformers

WORDNET = Path(os.environ.get("WORDNET", "/usr/share/wordnet"))
HELD_OUT = 200


def read_definitions() -> list[str]:
    """Each line has its word as its fifth field, and its definition after a bar."""
    lines = [line for line in (WORDNET / "data.noun").read_text().splitlines() if line[0] != " "]
    random.Random(0).shuffle(lines)
    return [f"{line.split()[4]}: {line.partition('|')[2].strip()}" for line in lines]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--samples", type=int, default=720)
    parser.add_argument("--batch-size", type=int, default=4, help="of each worker")
    parser.add_argument("--output", default="wordnet-lora")
    parser.add_argument("--plain", action="store_true")
    options = parser.parse_args()

    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    texts = read_definitions()[: HELD_OUT + options.samples]
    data = [tokenizer(text, truncation=True, max_length=32) for text in texts]
    base = transformers.AutoModelForCausalLM.from_pretrained(options.model)
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", lora_alpha=32))

    kind = transformers.Trainer if options.plain else gradpool.transformers.Trainer
    trainer = kind(
        model=model,
        args=transformers.TrainingArguments(
            options.output,
            per_device_train_batch_size=options.batch_size,
            num_train_epochs=1,
            learning_rate=1e-3,
            warmup_steps=5,
            logging_steps=10,
            eval_strategy="epoch",
            save_strategy="no",
        ),
        train_dataset=data[HELD_OUT:],
        eval_dataset=data[:HELD_OUT],
        data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
        processing_class=tokenizer,
    )
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()
