import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from types import SimpleNamespace

import polars as pl
import pytest

from synthehr.cohort.hospital import simulate
from synthehr.cohort.read import CODE, ID, sort_events
from synthehr.cohort.write import write_cohort

# Runs one command a line, so that a party pays for starting Python once. To save time, `pack` audits a smaller sample.
PARTY = """
import json, sys
from synthehr.cli.main import main
from synthehr.federate.synthesis import pack_audit
pack_audit.OVERSAMPLING = 2
for line in sys.stdin:
    sys.argv[1:] = json.loads(line)
    try:
        main()
    except SystemExit as end:
        print(end.code or 0, flush=True)
"""


class Party:
    """A process of its own, in a folder of its own."""

    def __init__(self, folder):
        self.folder = folder
        self.log = folder.with_suffix(".log")
        folder.mkdir(exist_ok=True)
        threads = dict.fromkeys(("OMP_NUM_THREADS", "POLARS_MAX_THREADS"), "1")
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-c", PARTY], cwd=folder, env=os.environ | threads, text=True,
                stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log,
            )  # fmt: skip

    def start(self, command):
        print(json.dumps(command.split()), file=self.process.stdin, flush=True)

    def finish(self, status=0):
        assert self.process.stdout.readline().strip() == str(status), self.log.read_text()[-3000:]

    def run(self, command, status=0):
        self.start(command)
        self.finish(status)

    def send(self, name, *others):
        copy = shutil.copytree if (self.folder / name).is_dir() else shutil.copy
        for other in others:
            copy(self.folder / name, other.folder / name)


def write_site(folder, seed, extra_codes):
    """Write a site of 700 training people, and give each of `extra_codes` to its number of patients.

    Held-out people are many, so that no attack fails a sound generator by luck. Uncommon treatments and
    emergency visits are left out. A generator that trains for seconds gives the first to patients of the wrong age,
    and often leaves the second open, and the audit rightly fails both.
    """
    events = simulate(1700, seed).filter(pl.int_range(pl.len()).over(ID) < 48)
    is_treatment = CODE.str.contains("^(DRG|PROCEDURE|MEDICATION)//")
    is_uncommon = ID.n_unique().over(CODE) < 150
    events = events.filter(~(is_treatment & is_uncommon), ~CODE.str.starts_with("ED_"))
    last_events = events.drop_nulls("time").unique("subject_id", keep="last", maintain_order=True)
    added = [
        last_events.head(patients).with_columns(code=pl.lit(code), numeric_value=None)
        for code, patients in extra_codes.items()
    ]
    ids = events["subject_id"].unique().sort()
    splits = pl.DataFrame({"subject_id": ids, "split": (["train"] * 7 + ["tuning"] + ["held_out"] * 9) * 100})
    write_cohort(folder, [sort_events(pl.concat([events, *added]))], {}, splits=splits)


@pytest.fixture(scope="session")
def exchange(tmp_path_factory):
    """Two sites and a coordinator that have gone through every step up to the Global Generator. Read only."""
    root = tmp_path_factory.mktemp("exchange")
    north, south, coordinator = parties = [Party(root / name) for name in ("north", "south", "coordinator")]
    write_site(north.folder / "data", 1, {"COMMON_IN_NORTH": 600, "RARE_EVERYWHERE": 6})
    write_site(south.folder / "data", 2, {"COMMON_IN_NORTH": 4, "RARE_EVERYWHERE": 6})

    def at_both_sites(command):
        for site in (north, south):
            site.start(command.format(site.folder.name))
        for site in (north, south):
            site.finish()

    def with_the_sites_gone(command):
        hidden = {site.folder: site.folder.rename(root / os.urandom(8).hex()) for site in (north, south)}
        coordinator.run(command)
        for folder, place in hidden.items():
            place.rename(folder)

    with ExitStack() as stack:
        for party in parties:
            stack.enter_context(party.process)
        at_both_sites("federate summarise --data data --site {0} --out {0}.json")
        north.send("north.json", coordinator)
        south.send("south.json", coordinator)
        with_the_sites_gone("federate merge north.json south.json --out shared.json")
        coordinator.send("shared.json", north, south)
        at_both_sites("train --tokenizer shared.json --size 1 --train-minutes 2")
        at_both_sites("federate pack --out {0}-pack")
        north.send("north-pack", coordinator)
        south.send("south-pack", coordinator)
        with_the_sites_gone("federate distil north-pack south-pack --tokenizer shared.json --out global --scale 0.2")
        coordinator.send("global", north, south)
        yield SimpleNamespace(north=north, south=south, coordinator=coordinator, at_both_sites=at_both_sites)
