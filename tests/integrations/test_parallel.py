import json

from tests.folders import write_dense_model
from tests.integrations.launch import run_ranks
from tests.integrations.ranks import CHECKS, MADE_UP


def test_two_processes_act_as_one(tmp_path):
    """Starting processes takes most of the time, so one pair runs all checks."""
    for name, changes in MADE_UP.items():
        write_dense_model(tmp_path / name, name, **changes)
    run_ranks("tests.integrations.ranks", 2, tmp_path)
    for rank in range(2):
        faults = json.loads((tmp_path / f"{rank}.json").read_text())
        report = "\n".join(f"{name}: {faults[name]}" for name in CHECKS if faults[name])
        assert not report, report
