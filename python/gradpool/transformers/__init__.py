"""Moves a Hugging Face Trainer onto gradpool.

from gradpool.transformers import Trainer
Trainer(model=model, args=args, train_dataset=data, pool={"name": "lm", "backups": 1}).train()
"""

from gradpool._errors import needing_extra

with needing_extra("transformers"):
    from gradpool._frontend.alone import keep_accelerate_alone
    from gradpool.transformers._trainer import Seq2SeqTrainer, Trainer

    keep_accelerate_alone()

__all__ = ["Seq2SeqTrainer", "Trainer"]
