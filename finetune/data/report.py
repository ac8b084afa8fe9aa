"""The account of what became of a source's rows."""

import logging
from dataclasses import dataclass, field

from finetune.tracking.console import counted

log = logging.getLogger(__name__)

_PLACES_SHOWN = 5


@dataclass
class SourceReport:
    source: str
    rows_read: int
    skipped: dict[str, list[str]] = field(default_factory=dict)  # places, by reason
    shortened: list[str] = field(default_factory=list)
    special_spellings: list[str] = field(default_factory=list)

    def skip(self, reason: str, place: str) -> None:
        self.skipped.setdefault(reason, []).append(place)

    def warn(self) -> None:
        findings = {f"skipped, {reason}": places for reason, places in self.skipped.items()}
        findings["with the prompt shortened to fit --context_length"] = self.shortened
        findings["with a special token spelled out, which is read as plain text"] = self.special_spellings
        for finding, places in findings.items():
            if places:
                more = f" and {len(places) - _PLACES_SHOWN:,} more" if len(places) > _PLACES_SHOWN else ""
                shown = ", ".join(places[:_PLACES_SHOWN])
                log.warning(f"{self.source}: {counted(len(places), 'row')} {finding} ({shown}{more}).")
