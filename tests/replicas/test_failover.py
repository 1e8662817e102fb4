import json
import subprocess
import sys
from pathlib import Path

import pytest

from support.needs import need_program, need_root


@pytest.mark.timeout(600)
def test_conversations_go_on_while_replicas_are_killed_paused_cut_off_and_restarted():
    need_root()
    for program in ("nginx", "minio", "ip"):
        need_program(program)
    command = ["unshare", "--net", sys.executable, "-m", "support.failover", "6", "1"]
    report = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[1]))

    for fault in ("killed", "paused", "partitioned"):
        (outcome,) = report[fault]
        assert outcome["notices"] >= outcome["moved"] >= 2
    assert report["restarted"][0]["moved"] >= 2
    assert report["counts"]["files"] > 0
