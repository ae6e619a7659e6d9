"""Moves an Accelerate loop onto gradpool.

from gradpool.accelerate import Accelerator
accelerator = Accelerator(pool={"name": "lm", "backups": 1})
"""

from gradpool._errors import needing_extra

with needing_extra("accelerate"):
    from gradpool._frontend.alone import keep_accelerate_alone
    from gradpool.accelerate._accelerator import Accelerator

keep_accelerate_alone()

__all__ = ["Accelerator"]
