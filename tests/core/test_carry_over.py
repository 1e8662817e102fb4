"""What of /workspace reaches the next sandbox, and what the notice says of the rest."""

from kernelpool import FileInfo
from support.cells import SEGFAULT, evaluate


def test_modes_times_folders_and_odd_names_are_carried_over(session):
    code = r"""
import os
os.makedirs('empty/inner'); os.mkdir('locked')
for name in ('tool.sh', 'locked/secret', 'two\nlines', b'caf\xe9', '.hidden'):
    with open(name, 'w') as f: f.write('text')
os.chmod('tool.sh', 0o755); os.utime('tool.sh', (1000, 1000))
os.chmod('locked/secret', 0); os.chmod('locked', 0)
os.symlink('/etc/passwd', 'link'); os.mkfifo('pipe')
open('/tmp/scratch', 'w').close()
"""
    evaluate(session, code)
    result = session.run(SEGFAULT)
    assert "the 5 files in /workspace were kept" in result.notice
    assert "link" in result.notice
    assert "pipe" in result.notice
    check = r"""
import os
assert os.listdir('empty') == ['inner'] and not os.path.exists('/tmp/scratch')
assert not os.path.lexists('link') and not os.path.lexists('pipe')
assert (os.stat('tool.sh').st_mode & 0o777, os.stat('tool.sh').st_mtime) == (0o755, 1000)
os.chmod('locked/secret', 0o600)
{open(name).read() for name in ('locked/secret', 'two\nlines', b'caf\xe9', '.hidden')}
"""
    assert evaluate(session, check) == {"text"}


def test_sparse_file_is_left_behind_by_name_and_costs_no_other(session):
    code = "open('small', 'w').write('ok'); open('sparse', 'w').truncate(2**40)\n"
    result = session.run(code + SEGFAULT)
    assert result.workspace == "lost"
    assert "could not be kept: sparse" in result.notice
    assert session.files.list() == [FileInfo("small", 2)]


def test_workspace_that_is_full_of_bytes_and_files_is_carried_over_whole(session):
    code = """
for n in range(9_999): open(str(n), 'w').close()
with open('big', 'wb', buffering=0) as f:
    while True: f.write(b'x' * 2**20)
"""
    assert "No space left" in session.run(code).error.value
    before = session.files.list()
    assert (len(before), sum(file.size for file in before)) == (10_000, 128 * 2**20)
    result = session.run(SEGFAULT)
    assert result.workspace == "kept", result.notice
    assert session.files.list() == before


def test_reset_after_a_loss_forgets_the_files_and_the_news(session):
    session.run("open('old', 'w').close()\n" + SEGFAULT)
    session.reset()
    result = session.run("import os; os.listdir()")
    assert (result.value, result.state, result.notice) == ("[]", "kept", None)
