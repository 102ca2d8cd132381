"""Writes TensorBoard's event files, and cuts them back with the run so that no step is ever doubled."""

import os
import struct
import textwrap
import time
from itertools import pairwise
from pathlib import Path
from typing import BinaryIO

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from ostro.runs.folder import RunFolder
from ostro.runs.trackers.base import Entry, Tracker

_OTHER_AXIS = "validation_by_"  # tags whose step is tokens or FLOPs
_FLOP_UNITS = ("FLOPs", "kFLOPs", "MFLOPs", "GFLOPs", "TFLOPs", "PFLOPs")


class TensorBoard(Tracker):
    """A tracker that writes one event file for each span of steps, named for the step after which it begins."""

    def __init__(self, run: RunFolder) -> None:
        self.folder = run.path / "tensorboard"
        self._file: BinaryIO | None = None
        # TensorBoard's steps are 64-bit, and its charts hold them as doubles.
        total = run.timeline.after(run.recipe.train.steps).flops
        self._unit = min(len(_FLOP_UNITS) - 1, max(0, (len(str(total)) - 13) // 3))

    def add(self, entry: Entry) -> None:
        event = Event(step=entry.step, wall_time=time.time())
        for tag, number in entry.scalars.items():
            event.summary.value.add(tag=tag, simple_value=number)
        for tag, (edges, counts) in entry.histograms.items():
            if counts:
                middles = [(low + high) / 2 for low, high in pairwise(edges)]
                total = sum(middle * count for middle, count in zip(middles, counts))
                histogram = {"min": edges[0], "max": edges[-1], "num": sum(counts), "sum": total}
                event.summary.value.add(tag=tag, histo=histogram | {"bucket_limit": edges[1:], "bucket": counts})
        for tag, text in entry.texts.items():
            value = event.summary.value.add(tag=tag, metadata={"plugin_data": {"plugin_name": "text"}})
            code_block = textwrap.indent("\n".join(text.splitlines()), "    ")  # it is shown as Markdown
            value.tensor.dtype = "DT_STRING"
            value.tensor.string_val[:] = [code_block.encode()]
        self._write(event, entry.step)
        for tag, loss in entry.scalars.items():
            if tag.startswith("validation/") and tag.endswith("/loss"):
                flops = entry.totals["flops"] // 1000**self._unit
                for axis, place in (("tokens", entry.totals["tokens"]), (_FLOP_UNITS[self._unit], flops)):
                    value = {"tag": _OTHER_AXIS + axis + tag.removeprefix("validation"), "simple_value": loss}
                    self._write(Event(step=place, wall_time=time.time(), summary={"value": [value]}), entry.step)

    def cut_after(self, step: int) -> None:
        self.close()
        files = [(int(path.suffix[1:]), path) for path in self.folder.glob("events.out.tfevents.*.after.[0-9]*")]
        for start, path in sorted(files, reverse=True):
            if start < step:
                os.truncate(path, _length_up_to(path, step))
                break
            path.unlink()

    def close(self) -> None:
        file = self._file
        self._file = None
        if file is not None:
            file.close()

    def _write(self, event: Event, step: int) -> None:
        if self._file is None:
            self.folder.mkdir(exist_ok=True)
            name = f"events.out.tfevents.{int(time.time())}.after.{step - 1:09}"
            self._file = (self.folder / name).open("ab", buffering=0)
            self._write(Event(wall_time=time.time(), file_version="brain.Event:2"), step)
        RecordWriter(self._file).write(event.SerializeToString())


def _length_up_to(path: Path, step: int) -> int:
    """Return the length in bytes of an event file's records up to a step.

    A record is an 8-byte length, a 4-byte checksum, the event, and another checksum.
    """
    length = 0
    with path.open("rb") as file:
        while len(header := file.read(12)) == 12:
            size = struct.unpack("<Q", header[:8])[0]
            if len(body := file.read(size + 4)) < size + 4:
                break
            event = Event.FromString(body[:size])
            if event.step > step and not any(value.tag.startswith(_OTHER_AXIS) for value in event.summary.value):
                break
            length = file.tell()
    return length
