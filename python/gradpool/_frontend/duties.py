"""Logging, evaluating and saving: what one worker does for all."""

import contextlib
import os
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from gradpool._frontend.alone import local_rank, machine_lock
from gradpool._frontend.main_worker import MainWorker, Throttle
from gradpool._frontend.members import Member
from gradpool._task import Task
from gradpool.torch._memos import Memos

_MEMORY = "framework's state"


@dataclass(frozen=True)
class Hooks:
    """How a framework is kept the same on every worker."""

    # What evaluating and saving change, such as the best metric, the patience and whether to stop.
    remember: Callable[[], Any]
    recall: Callable[[Any], None]
    on_main: Callable[[bool], None]  # This worker has become the main one, or has ceased to be.


class Duties:
    """Until `begin`, a worker knows of no others, and its launcher says whether it is rank 0."""

    def __init__(self, hooks: Hooks) -> None:
        self.is_main = False  # When last asked.
        self.is_acting = False  # In a task that this worker has won.
        # For a script with its own loop, between two passes: the epoch that has just ended, and
        # whether the job had gone beyond that before this worker came.
        self.ended_epoch: int | None = None
        self.is_catching_up = False
        self._hooks = hooks
        self._member: Member | None = None
        self._saves: Counter[str] = Counter()
        self._polls = Throttle()
        self._pushes_in_step = 0

    def begin(self, member: Member, memos: Memos, has_loaded: bool) -> None:
        """Also for after a load."""
        if self._member is None:
            self._main = MainWorker(member.worker.model, memos, lambda: member.held)
        self._member, self._memos = member, memos
        stored = memos.get(_MEMORY) if has_loaded else None
        is_from_before = stored is not None and stored["incarnation"] != member.held[0]
        if stored and is_from_before and stored["position"] > member.position:  # And so undone.
            self.remember()
        self._recall()

    def check_main(self) -> bool:
        """Takes the place of a main worker that has died."""
        if (is_main := self._main.ask()) != self.is_main:
            self.is_main = is_main
            self._hooks.on_main(is_main)
        return is_main

    def is_rank_zero(self, asks: bool = True) -> bool:
        """For scripts that guard their logs and files so. Unless it `asks`, it makes no call."""
        if self.is_acting or self._member is None:
            return self.is_acting or local_rank() == 0
        return not self.is_catching_up and (self.check_main() if asks else self.is_main)

    def poll(self, at_once: bool = False) -> None:
        """For each step. Now and then it hears of a decision to stop, and who is main."""
        assert self._member is not None
        before, self._pushes_in_step = self._pushes_in_step, self._member.progress.pushes_in_step
        if at_once or self._polls.is_due or self._pushes_in_step < before:
            with self._polls.timing():
                self._recall()
                self.check_main()

    def _recall(self) -> None:
        if stored := self._memos.get_if_new(_MEMORY):
            self._hooks.recall(stored["memory"])

    def remember(self) -> None:
        if self._member is not None and (memory := self._hooks.remember()) is not None:
            at = {"incarnation": self._member.held[0], "position": self._member.position}
            self._memos.put(_MEMORY, {**at, "memory": memory})

    @contextlib.contextmanager
    def _acting(self, is_acting: bool) -> Iterator[None]:
        was_acting, self.is_acting = self.is_acting, is_acting
        try:
            yield
        finally:
            self.is_acting = was_acting

    @contextlib.contextmanager
    def once(self, key: str) -> Iterator[bool]:
        """True for one worker, if possible the main one. The rest get False once that is done."""
        member = self._member
        assert member is not None
        member.settle()
        self._main.defer(key)
        self.check_main()
        with contextlib.ExitStack() as stack:
            if member.is_open:
                is_mine = stack.enter_context(member.worker.task(key))
            else:
                task = Task(member.worker.model, key, True, None, lambda: member.held)
                is_mine = stack.enter_context(task).is_won
            self._recall()
            with self._acting(is_mine):
                yield is_mine
            if is_mine:
                self.remember()

    @contextlib.contextmanager
    def saving_once(self, path: Any, sign: str = "") -> Iterator[bool]:
        """As `once`, for a script in which every worker saves to `path`.

        sign: A file that the folder `path` has once it is saved.
        """
        if self.is_acting or (member := self._member) is None:
            with machine_lock(), self._acting(True):
                yield True
            return
        if self.is_catching_up:  # It has not the weights that the script means.
            yield False
            return
        member.settle()
        epoch = self.ended_epoch
        place = f"{path} at {member.held[1]}" if epoch is None else f"{path} after epoch {epoch}"
        self._saves[place] += 1
        with self.once(f"save {self._saves[place]} of {place}") as is_mine, machine_lock():
            # It may have been saved on another machine, or deleted since an earlier run.
            saves = is_mine or (bool(sign) and not os.path.exists(os.path.join(path, sign)))
            with self._acting(saves):
                yield saves
