"""Moves a Lightning job onto gradpool.

lightning.Trainer(strategy=gradpool.lightning.Strategy(name="lm", backups=1))
"""

from gradpool._errors import needing_extra

with needing_extra("lightning"):
    from gradpool.lightning._strategy import Strategy

__all__ = ["Strategy"]
